"""kill -9 of `longhaul gc` and `longhaul verify`, which the same command then sees through."""

import json
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.crash.faults import Fault, Point
from tests.crash.miniature import TARGETS, essence, files_in, project_in
from tests.crash.reruns import fault_env
from tests.maintenance.site import flip_a_bit
from tests.project import LONGHAUL

pytestmark = pytest.mark.acceptance


def finished_copy(unbroken, folder):
    project = project_in(folder, unbroken.config)
    subprocess.run(["cp", "-a", unbroken.project.store, project.store], check=True)
    shutil.copytree(unbroken.project.results, project.results)
    shutil.rmtree(project.store / "names")
    return project


def through_kills(project, words, nths, check=lambda: None):
    """`nths` says, for each moment, at which times that it comes. Returns the number of kills."""
    points = {Point(words[0], moment, None): each for moment, each in nths.items()}
    faults = [Fault(point, nth, "both") for point, each in points.items() for nth in each]
    env, kills = fault_env(project.folder.parent, faults), 0
    while (run := project.attempt(*words, program=LONGHAUL, env=env)).code == -signal.SIGKILL:
        kills += 1
        check()
    assert "Traceback" not in run.output
    assert "Error" not in run.output
    print(f"{kills} kills of {words[0]}")
    return kills


def test_a_killed_gc_leaves_each_task_whole_or_gone(unbroken, tmp_path, random):
    project, calm = (finished_copy(unbroken, tmp_path / name) for name in ("killed", "calm"))
    for each in (project, calm):
        path = each.folder / "config" / "config.yaml"
        config = yaml.safe_load(path.read_text())
        del config["experiments"]["star"], config["datasets"]["star"]
        path.write_text(yaml.safe_dump(config))

    def check():
        for path in project.store.glob("*/*/receipt.json"):
            found = {n: essence(path.parent / n) for n in json.loads(path.read_text())["outputs"]}
            assert found == unbroken.outputs["/".join(path.parts[-3:-1])]

    nths = {"rename": random.sample(range(1, 25), 8), "delete": random.sample(range(1, 80), 8)}
    assert through_kills(project, ["gc", "--yes"], nths, check) == 16
    calm.run("gc", "--yes", program=LONGHAUL)
    ours, theirs = (
        {name for name in files_in(each.store) if not name.startswith(("locks/", "names/"))}
        for each in (project, calm)
    )
    assert ours == theirs
    assert not project.receipts("train")


def test_a_killed_verify_leaves_no_damage_in_use(unbroken, tmp_path):
    project = finished_copy(unbroken, tmp_path)
    flip_a_bit(project.task("prepare") / "shard-00001.h5")
    flip_a_bit(project.task("export") / "shard-00000.h5")
    flip_a_bit(project.results / "star" / "metrics.json")
    nths = {"rename": range(1, 60, 3), "delete": range(1, 30, 4)}
    assert through_kills(project, ["verify"], nths) >= 6
    project.run(*TARGETS, "prepare_star", "shard_star", env=fault_env(tmp_path / "calm", []))
    assert "Nothing is damaged" in project.run("verify", program=LONGHAUL).output
    for task, outputs in unbroken.outputs.items():
        assert {name: essence(project.store / task / name) for name in outputs} == outputs
    assert {name: essence(project.results / name) for name in unbroken.results} == unbroken.results
