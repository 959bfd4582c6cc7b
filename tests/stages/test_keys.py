"""All that a command can see of its inputs is in its key, and nothing that it has made is."""

import json

import h5py
import numpy as np
import pytest

from longhaul.config.load import load_config
from longhaul.report import manifest
from longhaul.shards import Dataset
from longhaul.store.folders import Store
from longhaul.store.lease import leased
from tests.planned import plan_of
from tests.stages.bench import stage


def with_frames(bench):
    np.save(bench.folder / "a.npy", np.zeros((4, 8, 8)))
    bench.config["datasets"] = {
        "d": {"files": {"f": {"path": "a.npy"}}, "fields": {"frames": {"file": "f"}}}
    }
    return bench


def test_a_command_sees_how_its_inputs_lie_so_that_is_in_its_key(bench):
    sizes = stage("s", "cat {shards}/*.h5 | wc -c > bytes")
    matrix = {"dataset.shards.compression": ["none", "gzip"]}
    with_frames(bench).stages(sizes, dataset="d", matrix=matrix).run()
    assert len({file.read_text() for file in bench.folder.glob("results/e-*/s/bytes")}) == 2


@pytest.mark.parametrize("placeholder", ["{files.f}", "{unpacked.f}/*"])
def test_so_is_the_name_of_a_file_but_not_its_folder(bench, placeholder):
    with_frames(bench).stages(stage("s", f"cp {placeholder} ."), dataset="d").run()
    (bench.folder / "moved").mkdir()
    for path, jobs in (("moved/a.npy", []), ("b.npy", ["run e.s"])):
        np.save(bench.folder / path, np.zeros((4, 8, 8)))
        assert bench.run(over={"datasets.d.files.f.path": path}) == jobs
    assert [file.name for file in bench.folder.glob("results/e/s/*")] == ["b.npy"]


def test_so_is_the_order_of_variables_where_one_reads_another(bench):
    def key(**env):
        (file := bench.folder / "e.json").write_text(
            json.dumps({"experiments": {"e": {"run": [stage("s", "echo $B", env=env)]}}})
        )
        return plan_of(load_config([file]), bench.folder, dry_run=True).runs["e"].task("s").key

    assert key(A="1", B="$A") != key(B="$A", A="1")
    assert key(A="1", B="$HOME") == key(B="$HOME", A="1")


def test_a_command_follows_the_links_of_an_hdf5_file_and_is_keyed_by_them(bench):
    with h5py.File("master.h5", "w") as master:
        master["x"] = h5py.ExternalLink("data.h5", "/x")
    bench.config["datasets"] = {"d": {"files": {"f": {"path": "master.h5"}}}}
    read = "python -c 'import h5py, sys; print(h5py.File(sys.argv[1])[\"x\"][()])' {files.f} > x"
    for value in (1, 2):
        with h5py.File("data.h5", "w") as data:
            data["x"] = value
        bench.stages(stage("s", read), dataset="d").run()
        assert bench.result("s/x") == f"{value}\n"


@pytest.mark.parametrize("pattern", ["**/*.sh", "."])
def test_code_leaves_out_the_store_and_the_results(bench, pattern):
    (bench.folder / "a.sh").write_text("echo true > made.sh")
    (bench.folder / "venv").mkdir()
    for name in ("pyvenv.cfg", "b.sh"):
        (bench.folder / "venv" / name).touch()
    bench.stages(stage("s", "sh {code}/a.sh", code=pattern)).run()
    for name in (manifest.FILE, "c.sh"):
        (bench.folder / "results" / name).touch()
    code = bench.plan().runs["e"].task("s").settings["code"]
    assert [name for name in code if name.endswith(".sh")] == ["a.sh"]
    named = bench.stages(stage("s", "ls {code}", code="results/e/*/*.sh")).plan()
    assert list(named.runs["e"].task("s").settings["code"]) == ["results/e/s/made.sh"]


def test_bytes_that_a_command_has_changed_serve_under_none_of_their_names(bench):
    spoil = 'for f in {shards}/*.h5; do printf X | dd of="$f" conv=notrunc; done'
    assert "changed its input" in with_frames(bench).stages(stage("s", spoil), dataset="d").error()
    bench.stages(stage("s", "! head -qc 1 {shards}/*.h5 | grep -a X"), dataset="d")
    assert [job.split()[0] for job in bench.run()] == ["prepare", "shard", "run"]


def test_what_was_made_from_such_bytes_is_not_taken_up(bench):
    edit = 'test -e "$TRACE" || echo wrong > {stages.one}/x; touch "$TRACE"; cp {stages.one}/x y'
    bench.stages(stage("one", "echo right > x"), stage("two", edit)).error()
    bench.run()
    assert bench.result("two/y") == "right\n"


def test_work_on_an_input_that_changed_meanwhile_is_not_taken_up(bench):
    (bench.folder / "a.txt").write_text("right")
    bench.config["datasets"] = {"d": {"files": {"f": {"path": "a.txt"}}}}
    edit = 'test -e "$TRACE" || echo wrong > {files.f}; touch "$TRACE"; cp {files.f} x'
    assert "has changed" in bench.stages(stage("s", edit), dataset="d").error()
    (bench.folder / "a.txt").write_text("right")
    bench.run()
    assert bench.result("s/x") == "right"


def test_a_file_that_is_left_among_the_inputs_is_found_by_no_other_stage(bench):
    leave = stage("two", "cd {stages.one}; mkdir cache; touch cache/a log.txt")
    bench.stages(stage("one", "touch x"), leave, stage("three", "ls {stages.one} > seen")).run()
    assert bench.result("three/seen") == "x\n"
    assert list(bench.task("run", "e.two").glob("added/*/files/cache/a"))


def test_such_a_file_stays_while_another_stage_reads_that_input(bench):
    one = stage("one", "touch x")
    bench.stages(one, stage("two", "touch {stages.one}/index; exit 75"))
    plan = bench.plan()
    bench.error()
    two = plan.runs["e"].task("two")
    index = bench.task("run", "e.one") / "files/index"
    # As while that stage is at work.
    note = {
        "format": "longhaul-beside-inputs",
        "format_version": 1,
        "inputs": {index.parents[1].name: []},
    }
    (bench.task("run", "e.two") / "work/beside-inputs.json").write_text(json.dumps(note))
    with leased(Store(bench.store).lock(two.key)):
        bench.stages(one, stage("other", "touch {stages.one}/index")).run()
        assert index.exists()
    bench.stages(one, stage("two", "touch {stages.one}/index; exit 75")).error()
    assert not index.exists()


def test_a_python_datasets_parts_are_keyed_by_linked_files(bench):
    with h5py.File("master.h5", "w") as master:
        master["x"] = h5py.ExternalLink("data.h5", "/x")
    (bench.folder / "mine.py").write_text(
        "import h5py\ndef read(files):\n    return [h5py.File(files['f'])['x'][()]]\n"
    )
    bench.config["datasets"] = {
        "d": {"files": {"f": {"path": "master.h5"}}, "python": "mine.py:read"}
    }
    for value in (1, 2):
        with h5py.File("data.h5", "w") as data:
            data["x"] = value
        bench.run("prepare", "d")
        folder = bench.store / "prepare" / bench.plan().datasets["d"].prepare.label
        assert Dataset(folder).read(slice(None))["input"].tolist() == [value]


@pytest.mark.parametrize("name", ["fit", "prepare", "model"])
def test_a_sweeps_values_reach_a_command_as_typed(bench, name):
    (file := bench.folder / "e.yaml").write_text(
        f"experiments: {{e: {{run: [{{name: {name}, command: echo, params: {{v: 0}}}}], "
        f"matrix: {{run.{name}.params.v: [1.10, 1.1, yes, 1_000, 1e-3]}}}}}}"
    )
    plan = plan_of(load_config([file]), bench.folder, dry_run=True)
    values = [each.task(name).settings["params"]["v"] for each in plan.runs.values()]
    assert values == ["1.10", "1.1", "yes", "1_000", "1e-3"]
