"""Users' stages, their code and checks, and sweeps are tasks like any other."""

import shutil

import pytest

from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.plan.selection import select_targets, sweep_targets, targets_of
from tests.maintenance.site import Site, flip_a_bit
from tests.maintenance.test_why import reasons
from tests.planned import plan_of

STAGES = [
    {"name": "make", "command": "sh {code}/make.sh > out.txt", "code": ["make.sh"]},
    {
        "name": "count",
        "command": "head -n {params.n} {stages.make}/out.txt > n.txt",
        "params": {"n": 1},
        "success": [{"exists": "n.txt"}],
    },
]
BENCH = {"experiments": {"bench": {"run": STAGES, "matrix": {"run.count.params.n": [1, 2]}}}}


@pytest.fixture
def bench(tmp_path):
    site = Site.create(tmp_path, BENCH)
    (tmp_path / "make.sh").write_text("echo one")
    return site


@pytest.mark.slow
def test_the_commands_know_the_targets_that_snakemake_knows(bench, star, monkeypatch):
    bench.edit(star)
    listed = {line.split()[0] for line in bench.run("--list-target-rules").output.splitlines()}
    listed = {name for name in listed if "/" not in name}  # A package's warning starts with a path.
    listed = {name for name in listed if "_" in name or name in ("all", "report")}
    monkeypatch.chdir(bench.folder)
    plan = plan_of(load_config(["config/config.yaml"]), bench.folder / "state", dry_run=True)
    assert listed == {"all", "report", "write_report", *targets_of(plan), *sweep_targets(plan)}
    listed.remove("write_report")
    assert len(select_targets(plan, sorted(listed))) == len(listed)


def test_an_edit_is_named_and_gc_then_takes_the_old_tasks_checks_and_code(bench):
    assert sorted(title.split()[0] for title in bench.states("run_bench")) == [
        *["run"] * 4,
        *["success"] * 2,
    ]
    bench.make("run_bench")
    assert bench.states() == {}
    bench.says("gc", "--yes")
    assert [bench.count(kind) for kind in ("run", "success", "code")] == [3, 2, 1]

    (bench.folder / "make.sh").write_text("echo two")
    lines = reasons(bench)["run bench-n_2.count"]
    assert lines[1:] == ["in run bench-n_2.make, make.sh has been edited"]
    bench.make("all")
    assert [bench.count(kind) for kind in ("run", "success", "code")] == [6, 4, 2]
    bench.says("gc", "--yes")
    assert [bench.count(kind) for kind in ("run", "success", "code")] == [3, 2, 1]
    assert bench.make("all") == []


def test_a_failed_condition_is_failed_and_its_stage_done(bench):
    stages = [STAGES[0] | {"success": [{"exists": "none.txt"}]}]
    bench.edit({"experiments.bench": {"run": stages, "matrix": None}})
    with pytest.raises(LonghaulError):
        bench.make("run_bench")
    assert bench.states() == {"success bench.make.run": "failed"}


def test_a_damaged_output_is_healed_and_checked_again_only_if_it_differs(bench):
    stages = [{"name": "draw", "command": "echo $RANDOM$$ > x", "success": [{"exists": "x"}]}]
    bench.edit({"experiments.bench": {"run": stages, "matrix": None}})
    bench.make("run_bench")
    first = bench.receipts("success")
    flip_a_bit(bench.task("run") / "files" / "x")
    bench.says("verify", code=1)
    bench.make("run_bench")
    assert bench.receipts("success") == first

    for path in (bench.task("run") / "files" / "x", bench.results / "bench" / "draw" / "x"):
        flip_a_bit(path)
    bench.says("verify", code=1)
    assert bench.make("run_bench") == ["run", "success"]
    assert bench.receipts("success")[0]["inputs"] != first[0]["inputs"]
    bench.says("verify")


def test_a_stage_that_was_made_from_a_model_follows_it_when_it_is_trained_again(site):
    stages = [
        {"name": "sum", "command": "sha256sum < {model} > sum"},
        {"name": "copy", "command": "cp {stages.sum}/sum ."},
    ]
    site.edit({"experiments.star.run": stages})
    site.make("all")
    shutil.rmtree(site.task("train"))
    (site.results / "star" / "model.pt").unlink()
    assert set(site.states()) == {"train star", "infer star", "run star.sum", "run star.copy"}
    assert site.states("run_star") == {"train star": "not needed"}
