"""Whatever a config or a manifest holds, it gives a plan or one line that says what is wrong."""

import json
import re
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longhaul.config.layers import layer_of
from longhaul.config.load import config_of, load_config
from longhaul.config.messages import MESSAGE_CHARACTERS
from longhaul.errors import LonghaulError
from longhaul.plan.selection import TaskCollector, select_targets, with_upstream
from longhaul.store.folders import Store
from tests.config.classes import CASES
from tests.config.studies import MODEL_MANIFEST, Site, config_with, study_of
from tests.planned import plan_of
from tests.project import REPOSITORY
from tests.server import Server
from tests.settings import all_settings

fuzzed = settings(max_examples=50)

# None leads out of the test's own folder, since planning reads what a path names.
TEXTS = [
    "", " ", "d", "e", "f", "s", "a b", "a\nb", "\0", "\x1b[2J", "\ud800", "é", "٣", "x" * 300,
    "copy/../x", "x/", "~nobody-here/x", "*", "[", "{", "{code}", "{params.x}", "{stages.s}",
    "1e999", "nan", "-1", "9" * 5000, "own.py:Net", "own.py:", ":", "a.b:c", "tool.txt", "scan.npz",
    "https://", "https://[", "https://example.org:x/", "file://x", "file:///no%00where", "all",
    "unet", "random", "crop", "frames", "cells",
]  # fmt: skip
NUMBERS = [0, 1, -1, 2, 0.5, 1e-320, 1e308, 2**31, 2**63, 10**99, float("inf"), float("nan")]
WORDS = sorted({word for key in all_settings() for word in re.findall(r"\w+", key)})
SCALARS = st.sampled_from([None, True, False, {}, [], *NUMBERS, *TEXTS])
KEYS = st.sampled_from(WORDS) | st.sampled_from(TEXTS)
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
CASE = st.sampled_from(CASES)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzing")
    with Server() as server, chdir(folder):
        yield Site(folder, server)


@contextmanager
def or_one_line():
    try:
        yield
    except LonghaulError as error:
        message = str(error)
    else:
        return
    assert message.isprintable()
    assert len(message) < MESSAGE_CHARACTERS + 10


def plan(*layers):
    config = None
    with or_one_line():
        config = config_of([layer_of(f"{n}.yaml", values) for n, values in enumerate(layers)])
    if config is None:
        return
    planned = plan_of(config, Path("state"), dry_run=True)
    store, results = Store(Path(config.store)), Path(config.results).resolve()
    for name in [*config.datasets, *config.experiments]:
        assert (results / name).resolve().parent == results
    for target in select_targets(planned, ["all", *(f"export_{name}" for name in config.datasets)]):
        try:
            target(planned)
        except LonghaulError:
            continue
        for task in with_upstream(TaskCollector(store).by(planned, [target]).needed):
            folder = store.folder(task.stage, task.name, task.key).path
            assert folder.resolve().parents[1] == store.root.resolve()
            assert not task.publish_to or Path(*task.publish_to).resolve().is_relative_to(results)


def places(values, above=()):
    if isinstance(values, dict | list):
        for key, item in values.items() if isinstance(values, dict) else enumerate(values):
            yield (*above, key)
            yield from places(item, (*above, key))


def spoil(data, values):
    """Replace, rename, remove or add something, anywhere in it."""
    *path, key = data.draw(st.sampled_from(list(places(values))))
    for each in path:
        values = values[each]
    change = data.draw(st.sampled_from(["replace", "rename", "add", "remove"]))
    if change == "remove" and path:
        del values[key]
    elif change == "replace" or isinstance(values, list):
        values[key] = json.loads(json.dumps(data.draw(VALUES)))
    else:
        new = values.pop(key) if change == "rename" else json.loads(json.dumps(data.draw(VALUES)))
        values[data.draw(KEYS)] = new


@fuzzed
@given(CASE, VALUES)
def test_any_value_for_a_setting(site, case, value):
    plan(site.filled(config_with(case.study, [replace(case, value=value)])))


@fuzzed
@given(CASE, st.data())
def test_any_change_to_a_configs_shape(site, case, data):
    values = site.filled(config_with(case.study, [case]))
    spoil(data, values)
    plan(values)


@fuzzed
@given(CASE, CASE, st.data())
def test_any_file_over_another(site, first, second, data):
    layers = [site.filled(config_with(case.study, [case])) for case in (first, second)]
    spoil(data, data.draw(st.sampled_from(layers)))
    plan(*layers)


@fuzzed
@given(CASE, st.data())
def test_any_matrix(site, case, data):
    values = site.filled(config_with(case.study, [case]))
    experiment = values["experiments"].setdefault("e", {"dataset": "d"})
    paths = places(experiment | {"dataset": values["datasets"]["d"]})
    names = ["".join(f"[{k}]" if type(k) is int else f".{k}" for k in path)[1:] for path in paths]
    endings = st.just("") | st.sampled_from(["[0]", "[9]", ".", "[x]"]) | KEYS.map(".{}".format)
    keys = st.tuples(st.sampled_from(names), endings).map("".join)
    lists = st.lists(VALUES, min_size=1, max_size=2)
    experiment["matrix"] = data.draw(st.dictionaries(keys, lists, min_size=1, max_size=2))
    plan(values)


PIECES = [
    "{",
    "}",
    "$",
    "\\",
    ".",
    " ",
    "'",
    "\n",
    "{code}",
    "{files.f}",
    "{unpacked.f}",
    "{model}",
]
PIECES += ["{stages.s}", "{stages.t}", "{params.word}", "{shards}", "{metrics.later}", "{source}"]
PIECES += ["{dataset}", "{dataset.main}", "{dataset.main.dir}", "{config.model_name}", "files", "f"]
COMMANDS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@fuzzed
@given(st.sampled_from(["scan", "commands"]), st.sampled_from(["d", "e"]), st.data())
def test_any_placeholders(site, study, owner, data):
    values = site.filled(config_with(study, []))
    stage = {"command": COMMANDS, "params": st.just({"word": "a"})}
    more = {
        "env": st.fixed_dictionaries({"A": COMMANDS}),
        "success": st.fixed_dictionaries({"sh": COMMANDS}),
        "code": st.just("tool.txt"),
    }
    stages = st.fixed_dictionaries(stage, optional=more)
    entries = values["datasets"] | values["experiments"]
    entries[owner]["run"] = [data.draw(stages) | {"name": name} for name in "st"]
    plan(values)


@fuzzed
@given(COMMANDS, st.data())
def test_any_manifest(site, command, data):
    fragment = {"id": "main", "url": "https://example.org/a.tar", "type": "archive", "size": 1}
    fragments = [fragment, {"id": "b c", "url": "https://example.org/b", "type": "file_list"}]
    fragment["checksum"] = {"md5": "a" * 32}
    manifests = {
        "a.json": {"name": "d", "fragments": fragments},
        "b.json": json.loads(json.dumps(MODEL_MANIFEST)) | {"success": [{"sh": "true"}]},
    }
    manifests["b.json"]["run"]["d"] = [{"name": "one", "command": f"ls {command}"}]
    spoil(data, manifests[data.draw(st.sampled_from(list(manifests)))])
    for name, manifest in manifests.items():
        Path(name).write_text(json.dumps(manifest))
    plan(study_of({"sabath": "a.json"}, sabath="b.json"))


SHIPPED = (REPOSITORY / "config" / "examples" / "siemens_star.yaml").read_bytes()
SLIPS = [
    *(bytes([each]) for each in b"\t\n\r :,-[]{}*&!|>'\"#%?<=\\\0\xff"), b"&a ", b"*a ", b"<<: ",
    b"!!int ", b"!!set ", b"!!float ", b"0x_", b"---\n", b"%YAML 1.", b'"\\U99999999"', b"9" * 5000,
    b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\xc2\x85", b"? ", b": ",
]  # fmt: skip


@fuzzed
@given(st.lists(st.tuples(st.integers(0, len(SHIPPED)), st.integers(0, 9), st.sampled_from(SLIPS))))
@example([(0, 0, b"\xff\xfe")])
def test_any_damage_to_a_file(site, slips):
    text = SHIPPED
    for place, lost, slip in slips:
        text = text[:place] + slip + text[place + lost :]
    Path("damaged.yaml").write_bytes(text)
    with or_one_line():
        load_config(["damaged.yaml"])


@pytest.mark.parametrize("name", ["..", "../x", "/x", "a/b", ".", "", "a\n", "-a", "~", "a\\b"])
@pytest.mark.parametrize("place", ["dataset", "experiment", "sweep", "file", "stage"])
def test_a_name_that_could_lead_elsewhere_is_refused(name, place):
    stage = {"name": "s", "command": "true"}
    values = {
        "dataset": {"datasets": {name: {"run": [stage]}}},
        "experiment": {"experiments": {name: {"run": [stage]}}},
        "sweep": {"experiments": {name: {"run": [stage], "matrix": {"run.s.save_s": [1]}}}},
        "file": {"datasets": {"d": {"files": {name: {"path": "a"}}}}},
        "stage": {"experiments": {"e": {"run": [stage | {"name": name}]}}},
    }[place]
    with pytest.raises(LonghaulError, match="letters, digits, _ and -"):
        config_of([layer_of("c.yaml", values)])


def test_a_matrix_value_a_label_or_a_fragments_id_becomes_a_plain_name(site):
    outside = "../../../outside"
    fragments = [{"id": outside, "url": "https://example.org/a"}]
    Path("a.json").write_text(json.dumps({"fragments": fragments}))
    Path("b.json").write_text(json.dumps({"run": {outside: "ls {dataset}"}}))
    values = study_of({"sabath": "a.json"}, sabath="b.json", matrix={"sabath.label": [outside]})
    config = site.config(values)
    ((point, experiment),) = config.experiments.items()
    for name in (point, experiment.run[0].name, *config.datasets["d"].files):
        assert re.fullmatch(r"[\w-]*outside[\w-]+", name)
    plan(values)


MARK = "open('was run', 'w')"


@pytest.mark.parametrize(
    "text",
    [
        "store: !!python/object/apply:builtins.open ['was run', 'w']",
        "!!python/object/new:builtins.dict {}",
        # Snakemake would take this for a template.
        f"__use_yte__: true\nstore: ?{MARK}.name",
    ],
)
def test_a_file_that_asks_for_python_is_refused(site, text):
    Path("asking.yaml").write_text(text)
    with pytest.raises(LonghaulError, match=r"^asking\.yaml"):
        load_config(["asking.yaml"])
    assert not Path("was run").exists()


def test_planning_runs_none_of_the_code_that_a_config_or_a_manifest_names(site):
    Path("loud").mkdir()
    for file in ("loud/__init__.py", "loud/net.py"):
        Path(file).write_text(f"{MARK}\ndef f(): pass\n")
    shell = "touch 'was run' $(touch 'was run')"
    checks = [{"python": MARK}, {"sh": shell}]
    manifest = {"run": shell, "env_vars": {"A": shell}, "success": checks}
    Path("b.json").write_text(json.dumps(manifest))
    dataset = {"python": "loud.net:f", "split": {"by": "random"}}
    values = study_of(dataset, model="loud/net.py:f", success=checks, resources={"setup": shell})
    values["experiments"]["theirs"] = {"sabath": "b.json"}
    Path("loud.yaml").write_text(yaml.safe_dump(values))
    planned = plan_of(load_config(["loud.yaml"]), Path("state"), dry_run=True)
    assert planned.results("e")
    assert planned.results("theirs")
    assert not Path("was run").exists()
