import hashlib
import json
import shutil

import numpy as np
import pytest

from longhaul.stages.commands.metrics import read_metrics
from tests import scans
from tests.server import Server
from tests.stages.bench import stage

WRITE = stage(
    "fit",
    r"""echo '{"loss": 0.25, "bad": NaN, "test": {"r": 0.9}, "note": "x"}' > metrics.json
    printf 'epoch,val_loss\n1,3\n2,1.5\n' > history.csv; printf abc > a.txt""",
    params={"word": "abc", "unused": 1},
)
ABC = hashlib.sha256(b"abc").hexdigest()


def test_conditions_of_each_kind_can_pass(bench):
    (bench.folder / "check.sh").write_text("test -s a.txt")
    conditions = [
        {"exists": "*.txt"},
        {"file": "a.txt", "sha256": ABC},
        {"metric": "loss", "min": 0.25, "max": 0.25},
        {"metric": "test.r", "min": 0.5},
        {"metric": "val_loss", "max": 2},
        {"metric": "epoch", "file": "history.csv", "min": 2},
        {"python": "all(a > b for a, b in zip(history['val_loss'], history['val_loss'][1:]))"},
        {"python": "loss < 1 and os.path.exists('a.txt') and Path('a.txt').read_text() == 'abc'"},
        {"python": "np.float32(loss) < 1 and re.search('b', 'abc')"},
        {"python": "np.array([loss]) < 1"},
        {"sh": "grep -qx {params.word} {folder}/a.txt"},
        {"sh": "sh {code}/check.sh", "code": "check.sh"},
    ]
    assert bench.stages(WRITE, success=conditions).run() == ["run e.fit", "success e.fit.run"]
    checked = json.loads((bench.task("success") / "receipt.json").read_text())["facts"]
    assert checked["conditions"][3] == {
        "condition": "metric: test.r, min: 0.5",
        "seen": "test.r is 0.9",
    }
    assert bench.run() == []
    (bench.folder / "check.sh").write_text("test -s b.txt")
    assert "`sh: sh {code}/check.sh` fails" in bench.error()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffepoch, loss\r\n1, 3\r\n\r\n2, 1.5\r\n,\r\n",
        "# made on 1 May\nA title,\nepoch,loss,\n1,3,\n2,1.5,\n",
        "sep=;\nepoch;loss\n1;3\n2;1,5\n",
        "epoch\tloss\n1\n2\t1.5",
    ],
)
def test_a_table_as_programs_save_it_gives_its_last_row(tmp_path, text):
    (tmp_path / "a.CSV").write_text(text)
    assert read_metrics(tmp_path / "a.CSV") == {"epoch": 2, "loss": 1.5}


FAILING = [
    ({"exists": "b.txt"}, "`exists: b.txt` fails: the folder holds a.txt, history.csv"),
    ({"file": "a.txt", "sha256": "0" * 64}, f"a.txt has the sha256 {ABC}"),
    ({"sha256": ABC}, "`file` must say which"),
    ({"metric": "loss", "max": 0.1}, "`metric: loss, max: 0.1` fails: loss is 0.25"),
    ({"metric": "loss", "min": 0.3}, "min: 0.3` fails: loss is 0.25"),
    ({"metric": "bad", "max": 1}, "fails: bad is nan"),
    ({"metric": "note", "max": 1}, 'note is "x", which is not a number'),
    ({"metric": "los", "max": 1}, "there is no los, only epoch, val_loss, loss"),
    ({"metric": "x", "max": 1, "file": "a.txt"}, "a.txt is not JSON"),
    ({"python": "2 * loss > val_loss"}, "fails: 2 * loss is 0.5, val_loss is 1.5"),
    ({"python": "lss < 1"}, "name 'lss' is not defined. It may use"),
    ({"python": "exit(0)"}, "it raised SystemExit"),
    ({"python": "(x > 9 for x in [1])"}, "it gives a generator, and not True or False"),
    ({"python": "[x > 9 for x in [1]]"}, "it gives [False], and not"),
    ({"python": "loss > 1, loss > 2"}, "it gives (False, False), and not"),
    ({"python": "Path('b.txt')"}, "it gives PosixPath('b.txt'), and not"),
    ({"python": "os.system('false')"}, "it gives 256, and not"),
    ({"python": "re.search('x', 'y')"}, "it gives None"),
    ({"sh": "wc -c < a.txt; exit 3"}, "it exited with 3 after printing `3`"),
]


def test_each_failed_condition_names_itself_and_the_value_seen(bench):
    conditions = [{"exists": "a.txt"}, *(condition for condition, _ in FAILING)]
    message = bench.stages(WRITE | {"success": conditions}).error()
    assert message.startswith("experiments.e.run[0].success: ")
    assert message.count("` fails: ") == len(FAILING)
    for _, words in FAILING:
        assert words in message


def test_a_failure_keeps_the_work_and_stops_what_follows_until_the_condition_changes(bench):
    def limit(most, *later):
        return bench.stages(WRITE | {"success": [{"metric": "loss", "max": most}]}, *later)

    after = stage("after", "touch made")
    assert str(bench.store / "run") in limit(0.1).error()
    limit(0.1, after).error()
    assert bench.ran == ["success e.fit.run"]
    assert not (bench.folder / "results").exists()
    assert limit(0.5, after).run() == ["success e.fit.run", "run e.after"]
    assert limit(0.6, after).run() == ["success e.fit.run"]
    limit(0.2, after, stage("last", "true")).error()
    assert bench.ran == ["success e.fit.run"]


def test_what_is_made_again_with_other_bytes_is_checked_again(bench):
    (bench.folder / "trace").write_text("good")
    bench.stages(stage("s", 'cp "$TRACE" x', success=[{"sh": "grep good x"}])).run()
    (bench.folder / "trace").write_text("bad")
    shutil.rmtree(bench.task("run"))
    shutil.rmtree(bench.folder / "results")
    for _ in range(2):
        assert "]` fails" in bench.error()


@pytest.mark.parametrize("stage", ["download", "decompress", "prepare", "shard"])
def test_a_built_in_stage_is_gated_whatever_has_been_made_from_it(bench, stage):
    holds = {"download": "a.npz", "decompress": "x.npy", "prepare": "*.h5", "shard": "*.h5"}[stage]
    key = f"datasets.d{'.files.f' * stage.startswith('d')}.success.{stage}"
    with Server() as server:
        url = server.serve("a.npz", scans.npz({"x": np.ones((4, 2, 2))}))
        bench.config["datasets"] = {
            "d": {"files": {"f": {"url": url}}, "fields": {"frames": {"file": "f"}}}
        }
        assert key.removesuffix(f".{stage}") in bench.error("shard", "d", {key: [{"exists": "no"}]})
    assert [job.split()[0] for job in bench.ran[-2:]] == [stage, "success"]
    assert stage not in [
        job.split()[0] for job in bench.run("shard", "d", {key: [{"exists": holds}]})
    ]
    bench.error("shard", "d", {key: [{"exists": "other"}]})
    assert len(bench.ran) == 1
    if stage != "shard":
        shutil.rmtree(bench.task(stage))
        assert bench.run("shard", "d", {key: [{"exists": "other"}]}) == []


def test_a_local_file_is_gated_too(bench):
    (bench.folder / "a.txt").write_text("abc")
    bench.config["datasets"] = {
        "d": {"files": {"f": {"path": "a.txt", "success": [{"sha256": ABC}]}}}
    }
    assert bench.stages(stage("s", "cat {unpacked.f}/a.txt"), dataset="d").run() == [
        "success d.f",
        "run e.s",
    ]
    bench.stages(stage("s", "cat {files.f}"), dataset="d")
    (bench.folder / "a.txt").write_text("abd")
    assert "a.txt has the sha256" in bench.error()


def test_a_result_is_not_shown_until_its_conditions_hold_whatever_the_target(bench):
    def second(*conditions):
        return bench.stages(stage("one", "touch x"), stage("two", "touch y", success=[*conditions]))

    def show_the_first():
        plan = bench.plan()
        tasks = list(plan.runs["e"].tasks.values())
        bench._run(plan, plan.publisher.publish(bench.folder / "results/e", tasks[:1], tasks))
        return [file.name for file in sorted(bench.folder.glob("results/e/*/*"))]

    second({"exists": "z"}).error()
    assert show_the_first() == ["x"]
    second({"exists": "y"}).run()
    # A copy may be the last one, so a new condition does not take it away.
    second({"exists": "z"}).error()
    assert show_the_first() == ["x", "y"]


def test_a_result_that_comes_back_from_its_copy_is_checked_with_its_code(bench):
    (bench.folder / "bad.txt").write_text("wrong\n")
    check = {"sh": "test -s {code}/bad.txt && ! grep -f {code}/bad.txt x"}
    bench.stages(stage("s", "ls {code} > x", code="bad.txt", success=[check])).run()
    shutil.rmtree(bench.store)
    assert bench.run() == ["run e.s", "success e.s.run"]


def test_our_own_files_meet_no_condition(bench):
    np.save(bench.folder / "a.npy", np.ones((4, 2, 2)))
    bench.config["datasets"] = {
        "d": {"files": {"f": {"path": "a.npy"}}, "fields": {"frames": {"file": "f"}}}
    }
    over = {"datasets.d.success.shard": [{"exists": "r*.json"}]}
    assert "fails: the folder holds" in bench.error("shard", "d", over)


@pytest.mark.parametrize("stage", ["reconstruct", "infer"])
def test_conditions_that_would_never_be_checked_are_refused(bench, stage):
    bench.config |= scans.miniature({"url": "https://a.invalid/scan.npz"})
    over = {"datasets.star.prepare": [], f"datasets.star.success.{stage}": [{"exists": "x"}]}
    assert f"star.success.{stage} would never be checked" in bench.error("train", "star", over)


def test_conditions_change_no_other_key(bench):
    bench.config |= scans.miniature({"url": "https://a.invalid/scan.npz"})
    groups = {
        "datasets.star.files.scan": ("download", "decompress"),
        "datasets.star": ("reconstruct", "prepare", "shard"),
        "experiments.star": ("train", "infer"),
    }
    over = {f"{g}.success.{s}": [{"exists": s}] for g, stages in groups.items() for s in stages}
    plans = [bench.plan(), bench.plan(over)]
    assert len({plan.experiments["star"].infer(".").key for plan in plans}) == 1
    gates = plans[1].jobs.ready(plans[1].experiments["star"].infer("."))[1:]
    assert {gate.rpartition("-")[0].rpartition(".")[2] for gate in gates} == {
        stage for stages in groups.values() for stage in stages
    }


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("loss < 1", "Put `python:` or `sh:` before it"),
        ({"python": "loss = 1"}, "is not a Python expression"),
        ({"metric": "loss"}, "no bound"),
        ({"metric": "loss", "min": 2, "max": 1}, "min above its max"),
        ({"exists": "a", "sh": "true"}, "exactly one of"),
        ({"exists": "a", "max": 1}, "goes only with metric"),
        ({"exists": "../a"}, "leaves the stage's folder"),
        ({"exist": "a"}, "Did you mean exists"),
        ({"sh": "ls {model}"}, "success[0] names {model}"),
    ],
)
def test_a_faulty_condition_is_refused_before_any_work(bench, condition, message):
    assert message in bench.stages(WRITE | {"success": [condition]}).error()
    assert not bench.store.exists()


@pytest.mark.acceptance
def test_a_reconstruction_an_export_and_a_further_dataset_are_gated(bench):
    np.savez("scan.npz", **scans.members())
    np.savez("next.npz", **scans.members(seed=1, grid=(6, 6)))
    bench.config |= scans.miniature({"path": "scan.npz"})
    bench.config["datasets"]["next"] = {"files": {"scan": {"path": "next.npz"}}}
    star = bench.config["experiments"]["star"]
    star |= {"train": {"epochs": 1}, "infer": {"datasets": ["next"]}}
    for target, key, name, shown in [
        ("prepare", "star.success.reconstruct", "*.np?", None),
        ("export", "star.success.export", "*.h5", "star.export"),
        ("infer", "next.success.infer", "predictions.h5", "star/next"),
    ]:
        assert key in bench.error(target, "star", {f"datasets.{key}": [{"exists": "no"}]})
        assert bench.ran[-2].split()[0] == key.rpartition(".")[2]
        if target == "infer":
            bench.run("train", "star", {f"datasets.{key}": [{"exists": "no"}]})
        assert not (shown and (bench.folder / "results" / shown).exists())
        again = bench.run(target, "star", {f"datasets.{key}": [{"exists": name}]})
        assert {job.split()[0] for job in again} <= {"success", "prepare"}
        assert not shown or list((bench.folder / "results" / shown).glob(name))
    star["run"] = [stage("s", "grep frames {metrics.next}")]
    assert bench.run("run", "star") == ["run star.s"]
