from longhaul.config.load import load_config

BASE = """
datasets:
  d:
    python: data.py:lines
    prepare:
      - run.py:run: {params: {field: 2}}
    split: {by: random}
experiments:
  e:
    dataset: d
    model:
      name: model.py:Net
      params: {members: 5, rate: 1e-3, sizes: [1, null, 2.0], bias: false}
      loss: {name: loss.py:f, params: {gamma: 2}}
"""
OVER = """
datasets:
  d: {python: {params: {count: 3}}}
experiments:
  e: {model: {loss: {name: loss.py:g}}}
"""


def test_params_arrive_as_typed_and_stay_with_the_code_that_they_were_written_for(study):
    study.write({"base.yaml": BASE, "over.yaml": OVER})
    config = load_config(["base.yaml", "over.yaml"])
    model, data = config.experiments["e"].model, config.datasets["d"]
    assert repr(model.params) == repr(
        {"members": 5, "rate": 0.001, "sizes": [1, None, 2.0], "bias": False}
    )
    assert (model.loss.name, model.loss.params) == ("loss.py:g", {})
    assert (data.python.name, data.python.params) == ("data.py:lines", {"count": 3})
    assert data.prepare[0].params == {"field": 2}
