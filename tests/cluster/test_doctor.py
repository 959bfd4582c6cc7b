"""`longhaul doctor`, and the example profiles. `sbatch` here is a script, and no cluster."""

import os
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from longhaul.maintenance.doctor import store
from longhaul.maintenance.doctor.environment import judge_gpus
from longhaul.maintenance.doctor.findings import FAILED, OK, WARNING
from longhaul.maintenance.doctor.jobs import PlannedJob
from tests.cluster.test_script import with_commands
from tests.project import LONGHAUL, Project

SBATCH = """[[ $1 == --test-only ]] || exit 9
[[ $* == *nowhere* ]] && echo "sbatch: error: invalid partition specified: nowhere" >&2 && exit 1
echo "sbatch: Job 7 to start at 2027-01-01T08:00:00" >&2"""


def doctor(folder, profile, stages, **commands):
    """Each finding's lines, by its subject and its first line."""
    runs = {name: {"run": [{"name": "a", "command": f": {name}"}]} for name in stages}
    config = {name: run | {"resources": stages[name]} for name, run in runs.items()}
    project = Project.create(folder / "study", {"experiments": config})
    before = set(project.folder.rglob("*"))
    env = with_commands(folder, sbatch=SBATCH, **commands) | {"TMPDIR": str(folder)}
    run = project.attempt("doctor", "--profile", profile, program=LONGHAUL, env=env)
    assert set(project.folder.rglob("*")) == before
    assert not list(folder.glob("tmp*"))
    found = re.findall(r"^(\S+) +(\S+) +(.*)\n((?: .*\n)*)", run.output, re.MULTILINE)
    lines = {(what, first): [state, *rest.split("\n")] for state, what, first, rest in found}
    return run.code, {key: [line.strip() for line in each] for key, each in lines.items()}


@pytest.mark.slow
def test_what_would_fail_after_the_wait_fails_now_and_leaves_nothing(tmp_path):
    stages = {"a": {}, "b": {}, "c": {"partition": "nowhere"}, "d": {"setup": "ls absent"}}
    stages |= {"e": {"sbatch": "--time=5"}, "f": {"container": "no-runtime image"}}
    code, found = doctor(tmp_path, "slurm", stages)
    assert code == 1
    state, _, reply, *_ = found["sbatch", "run a.a, run b.a, run d.a and 1 more"]
    assert (state, reply) == (OK, "sbatch: Job 7 to start at 2027-01-01T08:00:00")
    for subject, title, words in [
        ("sbatch", "run c.a", "invalid partition specified: nowhere"),
        ("sbatch", "run e.a", "is not allowed"),
        ("environment", "run d.a", "cannot access 'absent'"),
        ("environment", "run f.a", "no-runtime: command not found"),
    ]:
        assert found[subject, title][0] == FAILED
        assert words in " ".join(found[subject, title])
    assert found["environment", "run a.a, run b.a, run c.a and 1 more"][0] == OK


ALWAYS = "--requeue --open-mode=append --dependency=singleton --parsable --export=ALL"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "asked", "of_cpu_job", "of_gpu_job"),
    [
        (
            "perlmutter",
            {"gpus": 8, "nodes": 2, "constraint": "gpu", "qos": "regular"},
            "-t 240 -C cpu --qos=shared --nodes=1 --ntasks=1 --cpus-per-task=2",
            "--gres=gpu:4 -t 240 -C gpu --qos=regular --nodes=2 --ntasks-per-node=4 "
            "--cpus-per-task=32",
        ),
        (
            "frontier",
            {"gpus": 16, "nodes": 2},
            "-p batch -t 120 --nodes=1 --ntasks=1 --cpus-per-task=2",
            "--gres=gpu:8 -p batch -t 120 --nodes=2 --ntasks-per-node=8 --cpus-per-task=7",
        ),
    ],
    ids=["perlmutter", "frontier"],
)
def test_an_example_profile_asks_as_its_site_documents(
    tmp_path, site, asked, of_cpu_job, of_gpu_job
):
    # The setup shows what the profile's precommand has left, and spares the test importing torch.
    both = {"account": "m1", "setup": 'echo "on $NCCL_SOCKET_IFNAME"; false'}
    stages = {"cpu": both | {"threads": 2}, "gpu": both | asked}
    _, found = doctor(tmp_path, f"profiles/{site}", stages, sacctmgr="echo m1", module="true")
    for name, expected in (("cpu", of_cpu_job), ("gpu", of_gpu_job)):
        state, request, *_ = found["sbatch", f"run {name}.a"]
        assert state == OK
        assert sorted(shlex.split(request)) == sorted(f"{ALWAYS} -A m1 {expected}".split())
    assert ("on hsn0" in found["environment", "run cpu.a, run gpu.a"]) == (site == "frontier")


JOB = PlannedJob("train a", "train", False, None, None, [], None, [], 1, None, "auto")
WORKING = {"torch": "2.13", "is_built": True, "architectures": ["sm_75"], "names": ["T4"]}
WORKING |= {"fault": None, "is_allocated": False}
OLD_DRIVER = WORKING | {"names": [], "fault": "The NVIDIA driver on your system is too old"}


@pytest.mark.parametrize(
    ("job", "found", "state", "words"),
    [
        ({}, WORKING, OK, "1 × T4"),
        ({"gpus": 2}, WORKING, FAILED, "asks for 2 GPUs"),
        ({}, OLD_DRIVER, FAILED, "driver on your system is too old"),
        ({"gpus": 0, "device": "cuda"}, OLD_DRIVER, FAILED, "too old"),
        ({"gpus": 0}, OLD_DRIVER, OK, "runs on the CPU"),
        ({"is_remote": True}, OLD_DRIVER, WARNING, "srun"),
        ({"is_remote": True}, OLD_DRIVER | {"is_allocated": True}, FAILED, "too old"),
        ({"is_remote": True}, OLD_DRIVER | {"is_built": False}, FAILED, "asks for a GPU"),
        ({"is_remote": True, "gpu_model": "V100-32"}, OLD_DRIVER, FAILED, "cannot run on a V100"),
    ],
)
def test_a_login_node_need_have_no_gpu_but_its_torch_must_suit(job, found, state, words):
    verdict, detail = judge_gpus(replace(JOB, **job), found)
    assert verdict == state
    assert words in detail


def failures(path):
    return [each.detail for each in store.check_store(path) if each.state == FAILED]


def test_a_store_that_is_full_a_file_or_unable_to_lock_fails(tmp_path, monkeypatch):
    assert failures(tmp_path / "not" / "yet") == []
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    assert "Not a directory" in failures(tmp_path / "file" / "store")[0]
    # As on a bucket that is mounted with FUSE.
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path, *_: utime(path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    locks, space = failures(tmp_path)
    assert ("locks fail" in locks, "5 MB is free" in space) == (True, True)
