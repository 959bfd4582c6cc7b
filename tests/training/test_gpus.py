"""Which device a job opens. A stand-in names the GPUs; the reservations are real."""

import subprocess
import sys
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from longhaul.errors import LonghaulError
from longhaul.preemption import Paused
from longhaul.training import gpus
from longhaul.training.devices import open_job_device
from tests.simulated_gpu import cuda_driver
from tests.training.toys import Allocation

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)"


@pytest.fixture(autouse=True)
def _outside_slurm(monkeypatch):
    for name in ("JOB_ID", "JOB_GPUS", "STEP_GPUS", "GPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    monkeypatch.setattr(gpus, "POLL_S", 0.01)


def opened(device="auto", gpus=0, waits=None, **options):
    given = {"experiment": "e", "device": device, "gpus": gpus}
    job = SimpleNamespace(options=given, threads=1, preemption=Allocation(waits))
    with mock.patch.object(torch, "ones"):
        return open_job_device(job, **options)


@pytest.mark.parametrize(
    ("options", "env", "start"),
    [
        ({"gpus": 1}, {}, "experiments.e.resources.gpus asks"),
        ({"device": "cuda"}, {}, "experiments.e.train.device asks"),
        ({"gpus": 1, "asked_by": "reconstruct.device"}, {}, "This job was given"),
        ({}, {"SLURM_GPUS_ON_NODE": "4"}, "This job was given"),
        ({}, {"SLURM_JOB_GPUS": "0"}, "This job was given"),
    ],
)
def test_a_job_that_asked_for_a_gpu_in_any_way_fails_with_the_drivers_reason(
    monkeypatch, options, env, start
):
    with cuda_driver([]), mock.patch.object(torch.cuda, "init", side_effect=RuntimeError(TOO_OLD)):
        assert opened().type == "cpu"
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(LonghaulError) as caught:
            opened(**options)
        assert opened("cpu").type == "cpu"
    assert str(caught.value).startswith(start)
    assert TOO_OLD in str(caught.value)


def test_a_job_takes_a_free_gpu_or_waits_and_kill_9_frees_one():
    first, second = uuid.uuid4(), uuid.uuid4()
    with cuda_driver([first]):
        assert opened() == opened() == torch.device("cuda", 0)
        (lock,) = gpus._reserved.values()
        # Another process now has the reservation.
        other = subprocess.Popen(
            [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[lock.fileno()]
        )
    try:
        with cuda_driver([first, second]) as chosen:
            assert (opened().index, chosen) == (1, [1])
        with cuda_driver([first]):
            with pytest.raises(Paused):
                opened(waits=3)
            threading.Timer(0.05, other.kill).start()
            assert opened().index == 0
            assert other.wait(10) == -9
    finally:
        other.kill()
        other.wait()


@pytest.mark.parametrize(
    ("views", "fault"),
    [
        (["ab", "ab"], None),
        (["a", "b"], None),
        (["a", "a"], "2 of them can see only 1"),
        (["ab", "ab", "ba"], "3 of them"),
    ],
)
def test_ranks_that_would_share_a_gpu_are_refused(views, fault):
    ranks = mock.Mock(
        all_gather=lambda own: [(own[0], list(view)) for view in views] + [("other", ["a"])]
    )
    if fault:
        with pytest.raises(LonghaulError, match=fault):
            gpus.refuse_too_few(views[0], ranks, "key")
    else:
        gpus.refuse_too_few(views[0], ranks, "key")


@pytest.mark.parametrize(
    ("hip", "env", "shown"),
    [
        (None, {}, {"CUDA_VISIBLE_DEVICES": "1"}),
        (None, {"CUDA_VISIBLE_DEVICES": "7, GPU-a"}, {"CUDA_VISIBLE_DEVICES": "GPU-a"}),
        ("6.4", {"ROCR_VISIBLE_DEVICES": "4,5"}, {"CUDA_VISIBLE_DEVICES": "1"}),
        ("6.4", {"HIP_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "3"}),
    ],
)
def test_a_command_is_shown_only_its_own_gpus(monkeypatch, hip, env, shown):
    monkeypatch.setattr(torch.version, "hip", hip)
    with mock.patch.dict("os.environ", env, clear=True):
        assert gpus.variables_showing([1]) == shown
