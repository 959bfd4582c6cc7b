"""Too large a config is refused in little time and memory, and one at the limits is planned."""

import json
import os

import pytest

from longhaul.config import limits
from longhaul.config.layers import layer_of
from longhaul.config.load import config_of
from tests.capped import refusals
from tests.config.studies import CELLS, study_of
from tests.planned import plan_of

UNET = {"dataset": "d", "model": "unet"}


def doubling(first, form, count=40):
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{n}: &a{n} {form.replace('_', f'*a{n - 1}')}" for n in range(1, count)]
    return "\n".join(lines)


def stages(count):
    return [{"name": f"s{number}", "command": "true"} for number in range(count)]


def descent(count):
    trains = ({"init_from": f"e{number - 1}"} if number else {} for number in range(count + 1))
    return {f"e{number}": UNET | {"train": train} for number, train in enumerate(trains)}


def sweep(points, **rest):
    return UNET | {"matrix": {"train.seed": list(range(points))}} | rest


def commands(**rest):
    return {"experiments": {"e": {"run": stages(1)} | rest}}


MANY_FILES = {"files": {f"f{number}": {"path": "a"} for number in range(500)}}
OF_ITS_DATASET = {"matrix": {"dataset.workers": list(range(1, 2000))}}
MANIFESTS = {
    "deep.json": "[" * 100_000,
    "nested.json": '{"run": ' + "[" * 40 + "]" * 40 + "}",
    "wide.json": json.dumps({"run": "a"} | dict.fromkeys(map(str, range(60_000)), 1)),
}
VALUES, DEEP, EXPANDED = "over 100,000 values", "over 32 deep", "past 2,000,000 values"
TOO_LARGE = [
    ("#" * (limits.MOST_BYTES + 1), "over 4 MiB"),
    (doubling("[a]", "[_, _]"), VALUES),
    (doubling("{a: 1}", "{<<: [_, _]}"), VALUES),
    (doubling("x" * 100_000, "[_, _]", 8), VALUES),
    ("a: " + "[" * 100_000, DEEP),
    ("".join(f"{' ' * n}a:\n" for n in range(500)), DEEP),
    (doubling("a", "[" * 30 + "_" + "]" * 30, 60), DEEP),
    ("a: &a {b: [*a]}", "holds itself"),
    ("? " + "run." * 50_000 + "\n: [" + "a, " * 100 + "]", "key of over 500 characters"),
    ("a: 0x" + "f" * 100_000, "over 100 digits"),
    ("a: " + "9" * 100_000, "number that cannot be read"),
    (commands(matrix={"a": list(range(73)), "b": list(range(137))}), "has 10,001 points"),
    (commands(matrix={f"k{n}": list(range(10)) for n in range(50)}), "Keep all sweeps together"),
    (commands(matrix={f"k{n}": [1] for n in range(51)}), "has 51 keys"),
    (commands(matrix={"a." * 200 + "a": [1]}), DEEP),
    (study_of(CELLS, **sweep(2000, prepare=["fftshift"] * 1000)), EXPANDED),
    (study_of(MANY_FILES, **UNET | OF_ITS_DATASET), EXPANDED),
    (study_of(CELLS | {"prepare": ["fftshift"] * 101}), "only 100 entries"),
    (study_of(CELLS, **UNET, while_loading=["fftshift"] * 101), "only 100 entries"),
    (commands(run=stages(51)), "has 51 stages"),
    (commands(success={"python": "-" * 9000 + "1"}), "nested too deeply"),
    (commands(success={"python": "1" + "+1" * 4000}), "nested too deeply"),
    (commands(success={"python": "1" + ",1" * 5000}), "over 10,000 characters"),
    ({"datasets": {"d": CELLS}, "experiments": descent(101)}, "through over 100 experiments"),
    ({"store": "x" * 256}, "too long for a path"),
    (commands(sabath="deep.json"), DEEP),
    (commands(sabath="nested.json"), DEEP),
    (commands(sabath="wide.json"), VALUES),
    (commands(sabath="/dev/zero"), "over 4 MiB"),
    (commands(sabath="pipe"), "is a pipe"),
]


def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, text in MANIFESTS.items():
        (tmp_path / name).write_text(text)
    for number, (config, _) in enumerate(TOO_LARGE):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / f"{number}.yaml").write_text(text)
    setup = f"""
        import os
        from longhaul.config.load import load_config
        os.chdir({str(tmp_path)!r})
        itself = {{}}
        itself["experiments"] = itself
    """
    attempts = [f"load_config(['{number}.yaml'])" for number in range(len(TOO_LARGE))]
    attempts += ["load_config(['/dev/zero'])", "load_config([], itself)"]
    messages = refusals(setup, *attempts, memory_mb=700)
    expected = [*(words for _, words in TOO_LARGE), "over 4 MiB", DEEP]
    assert [(w, m) for w, m in zip(expected, messages, strict=True) if w not in m] == []


@pytest.mark.acceptance
def test_what_is_large_without_any_alias_is_refused_under_the_same_cap(tmp_path):
    wrong = {f"e{n}": UNET | {"dataset": f"missing{n}"} for n in range(5000)}
    fragments = [{"id": f"f{n}", "url": "https://example.org/a"} for n in range(2000)]
    labels = {each["id"]: "ls {dataset}" for each in fragments}
    data, model = tmp_path / "data.json", tmp_path / "model.json"
    data.write_text(json.dumps({"fragments": fragments}))
    model.write_text(json.dumps({"run": labels}))
    texts = [
        json.dumps(study_of({"sabath": str(data)}, sabath=str(model))),
        "a: [" + "1, " * 1_000_000 + "]",
        "".join(f"key{n}:\tvalue\t\n" for n in range(200_000)),
        json.dumps({"experiments": {"a": sweep(6000), "b": sweep(6000)}}),
        json.dumps(
            {"datasets": {f"d{n}": {"python": "a:b"} for n in range(5000)}, "experiments": wrong}
        ),
    ]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(text)
    attempts = [f"load_config([{str(file)!r}])" for file in sorted(tmp_path.glob("*.yaml"))]
    setup = "from longhaul.config.load import load_config"
    messages = refusals(setup, *attempts, memory_mb=700, cpu_s=60)
    expected = [EXPANDED, VALUES, VALUES, "Keep all sweeps together", "which is no dataset"]
    assert [(w, m) for w, m in zip(expected, messages, strict=True) if w not in m] == []


@pytest.mark.acceptance
def test_the_longest_chain_of_tasks_within_the_limits_is_planned(tmp_path):
    last = f"s{limits.MOST_STAGES - 1}"
    dataset = {"run": stages(limits.MOST_STAGES), "fields": {"image": {"file": last}}}
    dataset |= {"split": {"by": "random"}}
    dataset["fields"]["label"] = {"file": last}
    experiments = descent(limits.MOST_ANCESTORS)
    youngest = f"e{limits.MOST_ANCESTORS}"
    run = [stage | {"name": f"after_{stage['name']}"} for stage in stages(limits.MOST_STAGES)]
    experiments[youngest]["run"] = [run[0] | {"command": "ls {metrics}"}, *run[1:]]
    values = {"store": str(tmp_path), "datasets": {"d": dataset}, "experiments": experiments}
    plan = plan_of(config_of([layer_of("c.yaml", values)]), tmp_path, dry_run=True)
    assert plan.jobs.is_pending(plan.runs[youngest].task(f"after_{last}"))
