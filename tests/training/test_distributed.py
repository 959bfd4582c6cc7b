"""Real processes on gloo. Three serve all the tests, since each takes seconds to import torch."""

import json
import socket
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest

from longhaul.training import gpus
from longhaul.training.distributed import ProcessGroup
from tests.project import REPOSITORY
from tests.simulated_gpu import cuda_driver
from tests.training import toys
from tests.training.toys import STEPS, TRAIN, VAL, build, fit

MODELS = [{"kind": "Plain"}, {"kind": "Noisy", "micro_batch_size": 2}]
WORST = {"metrics": {"worst": "tests.training.toys:worst_error"}}
MODELS += [{"kind": "Weighted", "clip_grad_norm": 1, "ema_decay": 0.5} | WORST]


class Launcher:
    def __init__(self, data):
        self.data, self.processes = data, {}

    def __call__(self, count, folder, kind="Plain", **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        order = {"data": str(self.data), "folder": str(folder), "kind": kind} | options
        for rank in range(count):
            own = env | {"RANK": str(rank), "WORLD_SIZE": str(count)}
            print(json.dumps(order | {"env": own}), file=self.process(rank).stdin, flush=True)
        watchdog = threading.Timer(120, self.close)
        watchdog.start()
        lines = [self.processes[rank].stdout.readline() for rank in range(count)]
        watchdog.cancel()
        return [json.loads(line or "null") for line in lines]

    def process(self, rank):
        if rank not in self.processes or self.processes[rank].poll() is not None:
            self.processes[rank] = subprocess.Popen(
                [sys.executable, "-m", toys.__name__],
                cwd=REPOSITORY,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        return self.processes[rank]

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def launch(data):
    launcher = Launcher(data)
    yield launcher
    launcher.close()


def fit_alone(data, folder, kind, **settings):
    return fit(data, folder, build(getattr(toys, kind)), **settings)


def numbers(end):
    losses = [value for row in end["history"] for value in row.values()]
    return np.concatenate([losses, *map(np.ravel, end["last"].values())])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("model", [*MODELS, MODELS[1] | {"precision": "fp16"}], ids=str)
def test_ranks_that_stop_and_resume_give_the_same_bits(launch, folder, apart, count, model):
    done = 0
    for steps in (0, 4, 2, 3):
        ranks = launch(count, folder, steps=steps, **model)
        assert [rank["end"] for rank in ranks] == ["Paused()"] * count
        assert (ranks[0]["reported"][0], ranks[0]["reported"][-1]) == (done, done + steps)
        assert not any(rank["reported"] for rank in ranks[1:])
        done += steps
    unbroken = launch(count, apart(), **model)[0]["end"]
    assert len(unbroken["history"]) == 4
    assert [rank["end"] for rank in launch(count, folder, **model)] == [unbroken] * count


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_changing_ranks_changes_only_rounding_and_sees_each_sample_once(
    launch, data, folder, apart, model
):
    first = [*launch(1, folder, steps=2, **model), *launch(2, folder, steps=4, **model)]
    first += launch(3, folder, steps=STEPS - 6, **model)
    later = launch(3, folder, **model)
    for epochs, ranks in ((1, first), (3, later)):
        for part, ids in (("train", range(TRAIN)), ("val", range(TRAIN, TRAIN + VAL))):
            assert sorted(n for rank in ranks for n in rank[part]) == sorted(epochs * [*ids])
    assert all(rank["train"] for rank in later)
    alone = fit_alone(data, apart(), **model)
    np.testing.assert_allclose(numbers(later[0]["end"]), numbers(alone), rtol=1e-3, atol=1e-4)


def test_three_ranks_share_two_micro_batches_of_a_loss_that_is_no_mean(launch, data, apart):
    model = {"kind": "Weighted", "micro_batch_size": 4, "batch_size": 8} | WORST
    alone = fit_alone(data, apart(), **model)
    shared = launch(3, apart(), **model)
    assert all(rank["train"] for rank in shared)
    np.testing.assert_allclose(numbers(shared[0]["end"]), numbers(alone), rtol=1e-3, atol=1e-4)


def test_a_loss_per_optimizer_is_the_same_on_ranks_and_after_a_stop(launch, data, folder, apart):
    model = {"kind": "Alternating", "micro_batch_size": 3, "batch_size": 6, "lr": 0.01}
    model["optimizer"] = [{"name": "SGD", "match": "layers.4"}, "SGD"]
    launch(2, folder, steps=3, **model)
    resumed = launch(2, folder, **model)[0]["end"]
    assert resumed == launch(2, apart(), **model)[0]["end"]
    alone = fit_alone(data, apart(), **model)
    np.testing.assert_allclose(numbers(resumed), numbers(alone), rtol=1e-3, atol=1e-4)


def test_a_parameter_that_one_rank_uses_is_updated_on_all(launch, data, apart):
    model = {"kind": "Routing", "optimizer": "AdamW", "weight_decay": 0.1, "micro_batch_size": 3}
    alone = numbers(fit_alone(data, apart(), **model))
    for rank in launch(2, apart(), **model):
        np.testing.assert_allclose(numbers(rank["end"]), alone, rtol=1e-3, atol=1e-4)


def test_ranks_take_a_gpu_each_or_none(launch, folder):
    names = [str(uuid.uuid4()) for _ in range(3)]
    assert all(
        "2 of them can see only 1" in end for end in launch(2, folder, visible=names[:1], waits=0)
    )
    with cuda_driver([]):
        gpus.reserve(names, 1, ProcessGroup(), bool)
        assert launch(2, folder, visible=names[:2], waits=2) == ["Paused()"] * 2
        # They have given back the one that was free.
        assert gpus.reserve(names[1:2], 1, ProcessGroup(), lambda: True) == [0]
        gpus._reserved.pop(names[1]).close()
        assert sorted(launch(2, folder, visible=names, waits=0)) == [[1], [2]]


def test_ranks_that_meet_on_loopback_listen_nowhere_else(launch, folder):
    assert [rank["listens"] for rank in launch(2, folder, steps=0)] == [["127.0.0.1"]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "Faulty"}, "A shard is damaged."),
        ({"lr": 1e30}, "the loss became"),
        ({"lr": 1e30, "checkpoint_every_s": 0}, "the loss became"),
        ({"kind": "Counting"}, "changes its buffer offset"),
        ({"kind": "Teaching"}, "changes its frozen weight teacher"),
        ({"kind": "Renormalising"}, "changes its weight table.weight outside the optimizer"),
        ({"kind": "Noisy"}, "which 3 ranks cannot share. Set micro_batch_size to 2,"),
    ],
)
def test_a_fault_on_any_rank_is_raised_on_all(launch, folder, options, message):
    for rank in launch(3, folder, **options):
        assert rank["end"].startswith("LonghaulError")
        assert message in rank["end"]


def test_a_rank_that_dies_leaves_none_waiting(launch, folder):
    first, dead, last = launch(3, folder, "Mortal")
    assert dead is None
    assert first["end"].startswith("RankLostError")
    assert "gloo" in first["end"]
    assert last["end"].startswith("RankLostError")
    launch.processes[1].wait()
