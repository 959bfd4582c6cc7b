import hashlib
import io
import shutil
import sys
import tarfile

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset
from tests import scans
from tests.server import Server
from tests.stages.bench import stage


def test_an_edit_reruns_its_stage_and_those_after_it(bench):
    (bench.folder / "count.sh").write_text('wc -c < "$1"')

    def run(text="abc", **rest):
        return bench.stages(
            stage("write", "printf %s {params.text} > text", params={"text": text}),
            stage("count", "{code}/count.sh {stages.write}/text > n", code="count.sh", **rest),
        ).run()

    assert run() == ["run e.write", "run e.count"]
    assert bench.result("count/n") == "3\n"
    assert run() == run(resources={"mem_mb": 9}, save_s=1) == []
    assert run("abcd") == ["run e.write", "run e.count"]
    assert run() == []
    assert bench.result("count/n") == "3\n"
    assert run(env={"A": 1}) == ["run e.count"]
    (bench.folder / "count.sh").write_text('wc -l < "$1"')
    assert run() == ["run e.count"]
    assert bench.result("count/n") == "0\n"


def test_a_job_runs_the_code_that_it_was_planned_with(bench):
    (bench.folder / "say.sh").write_text("echo planned")
    plan = bench.stages(stage("say", "sh {code}/say.sh > said", code=["say.sh"])).plan()
    needs = plan.run("e")
    (bench.folder / "say.sh").write_text("echo edited")
    bench._run(plan, needs)
    assert bench.result("say/said") == "planned\n"


def test_a_list_picks_up_at_the_stage_and_the_command_that_failed(bench):
    second = [
        'echo b >> "$TRACE"; echo 1 > kept',
        'echo c >> "$TRACE"; echo x >> half; cat "$TRACE.ok"',
    ]
    bench.stages(stage("one", 'echo a >> "$TRACE"'), stage("two", second))
    assert "run[1] (two): command 2 of 2 exited with 1" in bench.error()
    assert "No such file" in (bench.task("run", "e.two") / "log.txt").read_text()
    (bench.folder / "trace.ok").touch()
    assert bench.run() == ["run e.two"]
    assert bench.trace == ["a", "b", "c", "c"]
    assert (bench.result("two/kept"), bench.result("two/half")) == ("1\n", "x\n")


def test_a_cut_command_that_changed_earlier_files_has_them_made_again(bench):
    bench.stages(stage("s", ["echo 1 > n", 'echo 2 >> n; cat "$TRACE"'])).error()
    (bench.folder / "trace").touch()
    bench.run()
    assert bench.result("s/n") == "1\n2\n"


def test_a_failure_within_a_pipe_or_before_the_last_line_fails_the_stage(bench):
    for command in ("false | cat", "false\ntrue"):
        assert "the command exited with 1" in bench.stages(stage("s", command)).error()


def test_a_script_that_is_not_named_as_code_is_pointed_out(bench):
    (bench.folder / "fit.sh").touch()
    assert "write {code}/fit.sh" in bench.stages(stage("s", "sh fit.sh")).error()


def test_purged_outputs_come_back_from_results_or_are_made_again(bench):
    build = 'echo a >> "$TRACE"; mkdir -p b/c; echo echo hello > b/c/tool; chmod +x b/c/tool'
    bench.stages(stage("build", build)).run()
    shutil.rmtree(bench.store)
    bench.stages(stage("build", build), stage("use", "{stages.build}/b/c/tool > out")).run()
    assert (bench.trace, bench.result("use/out")) == (["a"], "hello\n")
    (bench.task("run", "e.build") / "files/b/c/tool").unlink()
    shutil.rmtree(bench.folder / "results")
    used = (bench.task("run", "e.use") / "receipt.json").read_text()
    bench.run()
    assert bench.trace == ["a", "a"]
    assert (bench.task("run", "e.use") / "receipt.json").read_text() == used
    bench.stages(stage("other", "touch x")).run()
    assert [p.name for p in (bench.folder / "results/e").glob("[!.]*")] == ["other"]


def test_a_command_that_changes_its_input_fails_and_the_input_is_made_again(bench):
    first = stage("one", "echo a > x")
    assert (
        "has changed its input"
        in bench.stages(first, stage("two", "echo b > {stages.one}/x")).error()
    )
    bench.stages(first, stage("two", "cp {stages.one}/x y")).run()
    assert bench.result("two/y") == "a\n"


def test_files_are_seen_as_they_came_and_unpacked(bench):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("top/empty.txt"))
    (bench.folder / "pictures").mkdir()
    (bench.folder / "pictures/a.png").write_text("a")
    (bench.folder / "mine.txt").write_text("mine")
    with Server() as server:
        listed = "\n".join(server.serve(f"v/{n}.npy", n.encode()) for n in ("one", "two"))
        files = {
            "tar": {"url": server.serve("x.tar.gz", packed.getvalue())},
            "plain": {"url": server.serve("notes.txt", b"notes")},
            "many": {"url": server.serve("list.txt", listed.encode()), "list": True},
            "local": {"path": "mine.txt"},
            "folder": {"path": "pictures"},
        }
        bench.config["datasets"] = {"d": {"files": files}}
        commands = [
            "basename {files.tar} > out; sha256sum < {files.tar} | cut -c-64 >> out",
            "ls {unpacked.tar}/top >> out; ln -s {files.tar} no-output",
            "cat {files.plain} {unpacked.plain}/notes.txt {files.many}/{one,two}.npy >> out",
            "cat {files.local} {unpacked.local}/mine.txt {files.folder}/a.png >> out",
        ]
        bench.stages(stage("s", commands), dataset="d").run()
    digest = hashlib.sha256(packed.getvalue()).hexdigest()
    assert bench.result("s/out") == f"x.tar.gz\n{digest}\nempty.txt\nnotesnotesonetwomineminea"
    assert [path.name for path in (bench.folder / "results/e/s").iterdir()] == ["out"]
    (bench.folder / "mine.txt").write_text("edited")
    assert bench.run() == ["run e.s"]


CONVERT = """
python - {files.raw} <<'END'
import sys, numpy
numpy.save("frames.npy", numpy.loadtxt(sys.argv[1]).reshape(-1, 2, 2))
END
"""


def test_fields_read_what_a_datasets_stage_has_made(bench):
    np.savetxt("raw.txt", np.arange(12))
    bench.config["datasets"] = {
        "d": {
            "files": {"raw": {"path": "raw.txt"}},
            "run": [stage("convert", CONVERT), stage("unread", "true")],
            "fields": {"frames": {"file": "convert", "member": "frames.npy"}},
        }
    }
    assert bench.run("prepare", "d") == ["run d.convert", "prepare d"]
    frames = Dataset(bench.task("prepare")).read(slice(None))["frames"]
    np.testing.assert_array_equal(frames, np.arange(12).reshape(3, 2, 2))
    assert bench.run("run", "d") == ["run d.unread"]


def test_a_python_dataset_is_given_its_stages_folders(bench):
    (bench.folder / "data.py").write_text(
        "import numpy\n"
        "def read(files):\n"
        "    return [{'x': n} for n in numpy.loadtxt(files['count'] / 'n', ndmin=2)]\n"
    )
    bench.config["datasets"] = {
        "d": {"run": [stage("count", "seq 3 > n")], "python": "data.py:read"}
    }
    bench.run("prepare", "d")
    assert Dataset(bench.task("prepare")).read(slice(None))["x"].tolist() == [[1], [2], [3]]


def test_an_experiments_stage_waits_for_just_what_it_names(bench):
    bench.config |= scans.miniature({"path": "scan.npz"})
    (bench.folder / "scan.npz").write_bytes(b"never read")

    def waits_for(command):
        plan = bench.plan({"experiments.star.run": [stage("s", command)]})
        return [task.stage for task in plan.runs["star"].task("s").input_tasks]

    assert waits_for("true") == []
    assert waits_for("ls {shards}") == ["shard"]
    assert waits_for("ls {model} {predictions}") == ["train", "infer"]


def test_a_further_scan_goes_through_the_training_sets_stages(bench):
    bench.config |= scans.miniature({"path": "a"})
    for name in "ab":
        (bench.folder / name).write_text(name)
    over = {
        "datasets.star.run": [stage("convert", "cp {files.scan} data.npy")],
        "datasets.star.fields.frames.file": "convert",
        "experiments.star.infer.datasets": ["next"],
    }
    plan = bench.plan(over | {"datasets.next.files.scan.path": "b"})
    converted = plan.experiments["star"].infer("next").inputs["samples"].inputs["files.convert"]
    assert converted.inputs["files.scan"].path.name == "b"
    with pytest.raises(LonghaulError, match="next has no file scan"):
        bench.plan(over | {"datasets.next.files.other.path": "b"}).infer("star")


def test_a_container_needs_only_bash_and_no_variable_of_ours(bench):
    bench.container = ("env", "-i", "WHERE=inside")
    bench.stages(stage("s", "echo $WHERE $A {params.p} > out", env={"A": 1}, params={"p": 2})).run()
    assert bench.result("s/out") == "inside 1 2\n"


def test_python_is_ours_even_if_it_is_not_on_the_path(bench, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    bench.stages(stage("s", "python -c 'import sys; print(sys.prefix)' > prefix")).run()
    assert bench.result("s/prefix") == f"{sys.prefix}\n"


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([stage("s", "echo {params.lr}", params={"lrs": 1})], r"run\[0\] names .*mean params.lrs"),
        ([stage("s", "awk '{print}'")], "write {{print}}"),
        ([stage("s", "ls {model}")], "names {model}, which stands for nothing"),
        ([stage("a", "ls {stages.b}"), stage("b", "true")], "names {stages.b}"),
        ([stage("s", "ls {code}")], "List its files in `code`"),
        ([stage("s", "python fit.py", code="fit.py")], "write {code}/ before"),
        ([stage("s", "ls {code}", code="gone.py")], "gone.py names no file"),
        ([stage("s", "true"), stage("s", "true")], "two stages named s"),
        ([stage("s", {"code": None})], "Put it in quotes"),
        ([stage("s", [])], r"run\[0\].command is empty"),
        ([stage("s", "true", env={"A-B": 1})], "no name for a variable"),
        ([stage("s", "true", param={})], "Did you mean params"),
        ([{"name": "s"}], r"experiments.e.run\[0\].command is missing"),
        (["echo hello"], "must be a list of stages"),
    ],
)
def test_a_fault_in_a_list_is_named_before_anything_runs(bench, stages, message):
    with pytest.raises(LonghaulError, match=message):
        bench.stages(*stages).run()
    assert not bench.store.exists()


def test_what_nfs_keeps_of_a_deleted_file_is_no_output(bench):
    bench.stages(stage("a", "touch .nfs000000000123abcd00000001 .nfsrc")).run()
    assert [path.name for path in (bench.folder / "results/e/a").glob(".nfs*")] == [".nfsrc"]
