"""What is planned, and how that work grows."""

import json
import os
import shutil
import time
from contextlib import chdir

import pytest

from longhaul.config.preflight import Preflight
from longhaul.errors import LonghaulError
from longhaul.plan.invocation import ABANDONED_AFTER_S
from longhaul.plan.provenance import lineage
from longhaul.store import folders
from tests import scans
from tests.pictures import folder_project, write_pairs
from tests.planned import Planned, in_order
from tests.stages.bench import Bench, stage


@pytest.fixture
def bench(tmp_path):
    with chdir(tmp_path):
        yield Bench(tmp_path)


def messages(plan, files):
    """Of these files' jobs, and of all before them."""
    return sorted(job.message for job in in_order(plan, files))


def test_an_experiment_may_have_the_name_of_the_reports_job(tmp_path):
    config = scans.miniature({"url": "https://example.org/a"})
    config["datasets"]["next"] = {"files": {"scan": {"url": "https://example.org/b"}}}
    experiment = config["experiments"].pop("star") | {"infer": {"datasets": ["next"]}}

    def jobs(name):
        plan = Planned(tmp_path, config | {"experiments": {name: experiment}}).plan()
        return sorted(message.split()[0] for message in messages(plan, plan.report()))

    assert jobs("page") == jobs("other")


def test_a_sweep_surveys_its_files_once_for_each_model(tmp_path, monkeypatch):
    write_pairs(tmp_path / "data", range(3))
    surveys, run = [], Preflight.run
    monkeypatch.setattr(Preflight, "run", lambda self, files: surveys.append(run(self, files)))
    matrix = {"train.seed": [1, 2, 3], "model.width": [2, 3]}
    folder_project(tmp_path).plan({"experiments.e.matrix": matrix}).report()
    assert len(surveys) == 2

    matrix = {"model": [{"name": "unet"}, {"name": "ptychonn"}]}
    with pytest.raises(LonghaulError, match="ptychonn needs"):
        folder_project(tmp_path).plan({"experiments.e.matrix": matrix}).report()


def test_stages_that_each_read_the_last_two_are_not_walked_along_every_path(bench, monkeypatch):
    def chain(seed, count=12):
        stages = [stage("s0", f"echo {seed} > a"), stage("s1", "cp {stages.s0}/a .")]
        command = "cmp {{stages.s{}}}/a {{stages.s{}}}/a; echo > a"
        return stages + [stage(f"s{n}", command.format(n - 1, n - 2)) for n in range(2, count)]

    reads, read = [], folders.read_receipt
    bench.stages(*chain("")).run()
    monkeypatch.setattr(folders, "read_receipt", lambda path: reads.append(path) or read(path))
    for seed in ("", "another"):
        plan = bench.stages(*chain(seed)).plan()
        plan.run("e")
    shutil.rmtree(bench.store / "run")
    plan = bench.stages(*chain("")).plan()
    assert sum("comes back" in each for each in messages(plan, plan.run("e"))) == 12
    assert len(reads) < 12**3
    assert len(lineage(bench.stages(*chain("", 50)).plan().runs["e"].task("s49"))) == 50


def test_a_token_in_env_reaches_the_command_and_no_record(bench):
    def planned(token):
        env = {"HF_TOKEN": token, "OTHER_TOKEN": "$HOME", "MODE": "fast"}
        return bench.stages(stage("s", "printenv HF_TOKEN | rev > seen", env=env))

    planned("Zq123456").run()
    assert bench.result("s/seen") == "654321qZ\n"
    kept = [*bench.store.rglob("*"), *(bench.folder / "results").rglob("*")]
    assert not any(b"Zq1" in path.read_bytes() for path in kept if path.is_file())
    env = json.loads((bench.task("run") / "receipt.json").read_text())["settings"]["env"]
    assert env == {"HF_TOKEN": "[hidden]", "OTHER_TOKEN": "$HOME", "MODE": "[hidden 079c]"}

    plan = planned("Zq777777").plan()
    assert "run e.s: a hidden value has changed" in messages(plan, plan.run("e"))
    assert "Zq7" not in json.dumps(lineage(plan.runs["e"].task("s")))


def test_a_failed_commands_folder_goes_once_nothing_has_used_it_for_long(bench):
    plans = [bench.stages(stage("s", "true")).plan() for _ in range(4)]
    for plan in plans:
        plan.run("e")
    old, running, fresh, own = (plan.jobs.invocation.folder for plan in plans)
    (bench.folder / "log.txt").touch()
    (running / "run" / "s.log").symlink_to(bench.folder / "log.txt")
    for path in (old, running, *old.rglob("*"), *running.rglob("*")):
        os.utime(path, (time.time() - ABANDONED_AFTER_S - 60,) * 2, follow_symlinks=False)
    plans[-1].jobs.invocation.clean_up()
    assert set(own.parent.iterdir()) == {running, fresh}
