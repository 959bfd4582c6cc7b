import json
import shutil

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

from longhaul.errors import LonghaulError
from longhaul.models.custom.network import build
from longhaul.models.custom.settings import CustomModelSettings
from longhaul.preemption import Paused
from longhaul.trained import load_model
from longhaul.training.model import weights_of
from longhaul.training.settings import TrainSettings
from longhaul.usercode.running import running_from
from tests.preemptions import StopAt
from tests.usercode.conftest import CONFIG

MODEL = "experiments.e.model"


def forward(body, weights="nn.Linear(6, 1)", takes="values"):
    return f"""
        import torch
        from torch import nn
        class Net(nn.Module):
            def __init__(self, width=1):
                super().__init__()
                self.layer = {weights}
            def forward(self, {takes}):
                {body}
        """


def test_an_edit_reruns_just_what_depends_on_it(study):
    study.write({"step.py": "from scale import X\ndef f(v): return X * v", "scale.py": "X = 2"})
    study.write({"loss.py": "def f(out, true): return (out[:, 0] - true).abs().mean()"})
    over = {"datasets.d.prepare": [{"step.py:f": {"field": "input"}}], f"{MODEL}.loss": "loss.py:f"}
    everything = ["prepare", "prepare", "shard", "train"]

    def after_editing(name):
        with (study.folder / name).open("a") as stream:
            stream.write("\nY = 1\n")
        return study.stages("train", over)

    assert study.stages("train", over) == everything
    assert after_editing("unrelated.py") == []
    assert after_editing("loss.py") == everything[3:]
    assert after_editing("scale.py") == everything[1:]
    keys = {study.plan(over).experiments["e"].train.key}
    for width in (3, 3.0):
        keys.add(study.plan(over | {f"{MODEL}.params.width": width}).experiments["e"].train.key)
    assert len(keys) == 3


def test_a_stopped_training_gives_the_same_bits_and_no_edit_reaches_it(study):
    study.stages("train")
    unbroken = study.result("last.pt").read_bytes()
    for folder in (study.store / "train", study.folder / "results"):
        shutil.rmtree(folder)
    plan = study.plan()
    needs = plan.train("e")
    study.write({"model.py": "raise SystemExit"})
    for _ in range(2):
        with pytest.raises(Paused):
            study._run(plan, needs, preemption=StopAt(2))
    study._run(plan, needs)
    assert study.result("last.pt").read_bytes() == unbroken


def test_scores_and_predictions_are_the_modules_own_and_loading_runs_only_named_code(study):
    study.stages()
    slopes = np.linspace(-1, 1, 24)[20:]
    inputs, path = slopes[:, None] * np.arange(6.0), study.result("model.pt")
    with pytest.raises(LonghaulError, match=r"code=\['model.py:Net'\]"):
        load_model(path).network()
    with pytest.raises(LonghaulError, match="needs the code"):
        load_model(path, code="model.py:Other").predict(inputs)
    trained = load_model(path, code="model.py:Net")
    network, (expected,) = trained.network(), trained.predict(inputs)
    assert type(network).__name__ == "Net"
    network.load_state_dict(torch.load(path, weights_only=True)["weights"])
    with h5py.File(study.result("predictions.h5")) as file:
        assert file["index"][:].tolist() == [20, 21, 22, 23]
        np.testing.assert_array_equal(file["output"], expected)
    metrics = json.loads(study.result("metrics.json").read_text())
    mse = np.mean((expected[:, 0] - slopes) ** 2)
    assert [metrics["mse"], metrics["loss"]] == pytest.approx([mse, mse], rel=1e-5)
    (study.folder / "model.py").write_text((study.folder / "model.py").read_text() + "# later\n")
    with pytest.raises(LonghaulError, match=r"model\.py has changed.*allow_edited=True"):
        trained.network()
    assert load_model(study.result("model.pt"), "model.py:Net", allow_edited=True).network()


def set_up(study, model, ranks=2, **train):
    """A user's model as a rank has it before the first step, and the weights it was built with."""
    study.write({"model.py": model})
    samples = study.samples("e")["train"]
    with running_from(study.folder):
        model = build(CustomModelSettings(name="model.py:Net"), {"input": (6,), "target": ()})
        before = weights_of(model)
        model.set_up(samples, TrainSettings(batch_size=8, **train), torch.device("cpu"), ranks)
    return model, before


ZEROED = "nn.Linear(6, 1); [nn.init.zeros_(each) for each in self.parameters()]"


@pytest.mark.parametrize(
    ("body", "weights", "is_samplewise"),
    [
        ("return self.layer(values)", "nn.Linear(6, 1)", True),
        ("return self.layer(values - values.mean(0))", "nn.Linear(6, 1)", False),
        ("return self.layer(values - values.mean(0))", ZEROED, False),
        ("return self.layer(values), values.std()", "nn.Linear(6, 1)", False),
        ("return self.layer(values)", "nn.Sequential(nn.Linear(6, 1), nn.Dropout(1e-9))", False),
        ("return self.layer(values)", "nn.Sequential(nn.Linear(6, 1), nn.BatchNorm1d(1))", False),
    ],
)
def test_ranks_share_a_micro_batch_only_where_that_changes_nothing(
    study, body, weights, is_samplewise
):
    model, before = set_up(study, forward(body, weights))
    assert model.samplewise == model.separable == is_samplewise
    assert all(values.equal(before[name]) for name, values in model.state_dict().items())


def test_a_model_that_draws_random_numbers_only_after_its_trial_is_stopped(study):
    code = forward("return nn.functional.dropout(self.layer(values), 0.5, len(values) > 4)")
    model, _ = set_up(study, code)
    with pytest.raises(LonghaulError, match=r"begun to draw.*Set train\.micro_batch_size"):
        model.loss({"input": torch.ones(5, 6), "target": torch.ones(5)})
    assert not set_up(study, code, micro_batch_size=4)[0].samplewise


def test_a_buffer_that_each_rank_would_change_for_itself_is_refused(study):
    code = forward("return self.layer(values)", "nn.utils.spectral_norm(nn.Linear(6, 2))")
    set_up(study, code, ranks=1)
    with pytest.raises(LonghaulError, match=r"changes its buffer layer\.weight_.*one rank"):
        set_up(study, code)


GOOD = forward("return self.layer(values)")


@pytest.mark.parametrize(
    ("model", "over", "message"),
    [
        (
            forward("return self.layer(values.T)"),
            {},
            r"^model.py:Net failed at model.py, line 8, in forward: RuntimeError: mat1 .* It was "
            r"given input of 4×6 float32.\n  model.py, line 8, in forward\n    return self.*T\)$",
        ),
        (forward("pass"), {}, "model.py:Net returned None"),
        (forward("return values * self.layer.bias"), {}, "8×6 float32 where target is 8 float32"),
        (forward("return self.layer(values).exp().add_(1)"), {}, "inplace.*backward pass"),
        (forward("return self.layer(values).detach()"), {}, "does not require grad"),
        (forward("return values", "None"), {}, "no weights to train"),
        (forward("return values", "nn.Linear(1, 1).double()"), {}, "layer.weight of torch.float64"),
        (forward("pass", takes="a, b"), {}, r"called with \(input\), and takes \(a, b\)"),
        ("def Net(): return 3", {}, "gave something of type int"),
        (GOOD, {"params.widht": 3}, r"experiments.e: .*no parameter widht. Did you mean width\?"),
        (GOOD, {"width": 3}, r"e.model has width.* write params: {width: …}"),
        (GOOD, {"name": "model.py"}, "model.name must be file.py:name or package.module:name"),
        (GOOD, {"name": "no.such:Net"}, "There is no module no,"),
        (GOOD, {"name": "torch.nn:linear"}, r"torch.nn has no linear. Did you mean Linear\?"),
        (GOOD, {"target": "y"}, "model.target is y, and the fields are input, target"),
        (GOOD, {"loss": "mes"}, "model.loss must be 'mse'"),
        (GOOD, {"loss": "cross_entropy"}, "scores on the second axis"),
        (GOOD, {"loss": "bce"}, "from 0 to 1"),
        (GOOD, {"loss": "torch:sub"}, "returned 8×8 float32. Return one real number"),
        (GOOD, {"loss": "loss.py:detached"}, "has no gradient"),
    ],
)
def test_a_wrong_name_signature_or_shape_gets_one_message(study, model, over, message):
    study.write({"model.py": model, "loss.py": "def detached(a, b): return a.detach().mean()"})
    with pytest.raises(LonghaulError, match=message):
        study.stages("train", {f"{MODEL}.{key}": value for key, value in over.items()})


@pytest.mark.parametrize(
    ("model", "fields", "shapes"),
    [
        (
            {"name": "ptychonn", "width": 1},
            "frames=draw((8, 8)), labels=draw((8, 8)) + 0j, positions=draw(2)",
            "output[1].shape == target.shape == (len(target), 4, 4) and target.is_complex()",
        ),
        (
            {"name": "unet", "width": 1, "depth": 1, "image_shape": 8},
            "image=draw((8, 8)), label=np.eye(8, dtype='uint8')",
            "output.shape[1:] == (2, 8, 8) and target.shape[1:] == (8, 8)",
        ),
        (
            {"name": "autophasenn", "width": 1, "size": 32, "design": "compact"},
            "magnitude=draw((32, 32, 32))",
            "output.shape == target.shape == (len(target), 32, 32, 32)",
        ),
    ],
    ids=["ptychonn", "unet", "autophasenn"],
)
def test_a_built_in_model_trains_by_the_users_loss(study, model, fields, shapes):
    study.write(
        {
            "data.py": f"""
                import numpy as np
                def lines(draw=np.random.random): return [dict({fields}) for _ in range(3)]
                """,
            "loss.py": f"""
                def f(output, target, level):
                    assert {shapes}
                    return 0 * output[0].mean() + level
                """,
        }
    )
    split = {"by": "range", "train": [0, 2], "val": [2, 3], "test": None}
    loss = {"name": "loss.py:f", "params": {"level": "25e-1"}}
    over = {MODEL: model | {"loss": loss}, "datasets.d.split": split}
    over["experiments.e.train.metrics"] = {"m": loss | {"params": {"level": 4}}}
    assert study.run("train", "e", over)[-1].facts["best_val_loss"] == 2.5
    assert study.result("history.csv").read_text().endswith(",4.0\n")
    if model["name"] == "unet":
        study.run("infer", "e", over)
        assert json.loads(study.result("metrics.json").read_text())["m"] == 4
    (study.folder / "loss.py").unlink()
    assert isinstance(load_model(study.result("model.pt")).network(), torch.nn.Module)


def test_a_model_starts_from_anothers_weights_and_buffers(study):
    study.write(
        {
            "model.py": """
                import torch
                class Net(torch.nn.Module):
                    def __init__(self):
                        super().__init__()
                        self.module = torch.nn.Linear(6, 1)
                        self.register_buffer("offset", torch.rand(6))
                    def forward(self, values):
                        return self.module(values - self.offset)
                """
        }
    )
    train = {"init_from": "e", "epochs": 1, "lr": 1e-9, "seed": 1}
    study.run("train", "f", {"experiments.f": CONFIG["experiments"]["e"] | {"train": train}})
    (first,) = study.store.glob("train/e-*/model.pt")
    torch.testing.assert_close(load_model("results/f/model.pt").weights, load_model(first).weights)


def test_a_model_starts_from_part_of_a_safetensors_file_and_keeps_a_frozen_layer(study):
    given = {"body.0.weight": torch.rand(4, 6), "body.0.bias": torch.rand(4), "fc": torch.rand(9)}
    safetensors.torch.save_file(given, "given.safetensors")
    train = {"init_weights": {"rename": {"body": "layers"}, "exclude": ["fc", "layers.2"]}}
    train |= {"freeze": "layers.0.weight", "weight_decay": 0.1}
    over = {f"experiments.e.train.{key}": value for key, value in train.items()}
    with pytest.raises(LonghaulError, match=r"train\.init_weights .* init_from, which is not set"):
        study.plan(over)
    study.run("train", "e", over | {"experiments.e.train.init_from": "given.safetensors"})
    weights = load_model(study.result("last.pt")).weights
    assert weights["layers.0.weight"].equal(given["body.0.weight"])
    assert 0 < (weights["layers.0.bias"] - given["body.0.bias"]).abs().max() < 0.01
