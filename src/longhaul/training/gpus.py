"""Gives each rank and each job on a machine a GPU of its own.

A GPU is reserved by binding an abstract Unix socket that is named after its UUID. So processes
agree on it whatever their CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES, and
the kernel frees it however the process ends.
"""

import errno
import logging
import os
import random
import socket
import time
from collections.abc import Callable, Sequence

import torch

from longhaul import slurm
from longhaul.errors import LonghaulError
from longhaul.preemption import Paused
from longhaul.training.distributed import ProcessGroup

log = logging.getLogger(__name__)

POLL_S = 1.0
CUDA_ERRORS = (RuntimeError, torch.cuda.DeferredCudaCallError)

# By name. A process keeps them until it ends, as it does its memory on those GPUs.
_reserved: dict[str, socket.socket] = {}


def visible_gpus() -> list[str]:
    """A name for each, in torch's order. If there is none, one of `CUDA_ERRORS` says why."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise RuntimeError(
            f"torch {torch.__version__} is a CPU build. Install one for your GPU, as in envs/"
        )
    # `is_available` would hide the driver's reason.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    uuids = [
        str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())
    ]
    if not uuids:
        raise RuntimeError("CUDA finds no device. Check CUDA_VISIBLE_DEVICES")
    # Some AMD cards have no serial number, and so share a UUID.
    return [f"{uuid} {uuids[:n].count(uuid)}" for n, uuid in enumerate(uuids)]


def slurm_has_given_gpus() -> bool:
    """Whether this process's job has GPUs, by whichever option they were requested."""
    on_node = os.environ.get("SLURM_GPUS_ON_NODE", "0")  # since SLURM 21.08
    return on_node != "0" or any(os.environ.get(f"SLURM_{of}_GPUS") for of in ("JOB", "STEP"))


def refuse_too_few(visible: Sequence[str], ranks: ProcessGroup, key: str) -> None:
    """Every rank calls this. SLURM may show each rank all of its node's GPUs, or only its own."""
    everyone = ranks.all_gather((socket.gethostname(), list(visible)))
    for host in dict(everyone):
        seen = [names for place, names in everyone if place == host]
        for own in seen:
            confined = sum(set(names) <= set(own) for names in seen)
            if confined > len(own):
                raise LonghaulError(
                    f"{key}: each rank needs a GPU of its own, but on {host}, {confined} of them "
                    f"can see only {len(own)}. Ask for fewer, check CUDA_VISIBLE_DEVICES, or set "
                    "train.device to cpu."
                )


def reserve(
    visible: Sequence[str], count: int, ranks: ProcessGroup, should_stop: Callable[[], bool]
) -> list[int]:
    """Waits until every rank has `count` GPUs, and returns the indices of this rank's.

    Ranks take theirs together or not at all, or two jobs could each hold what the other needs.
    """
    order = [(ranks.local_rank + n) % len(visible) for n in range(len(visible))]
    order.sort(key=lambda index: visible[index] not in _reserved)
    has_waited = False
    while True:
        taken: list[int] = []
        for index in order:
            if len(taken) < count and _take(visible[index]):
                taken.append(index)
        if not ranks.any(len(taken) < count):
            return taken
        for index in taken:
            _reserved.pop(visible[index]).close()
        if ranks.any(should_stop()):
            raise Paused
        if not has_waited:
            log.info("Waiting for a GPU, which another longhaul job on this machine is using.")
        has_waited = True
        # At random, so that two jobs that have each backed off do not collide again.
        time.sleep(random.SystemRandom().uniform(0, POLL_S))


def reserve_for_command(count: int, should_stop: Callable[[], bool]) -> dict[str, str]:
    """Waits for that many GPUs, or for all that there are. Returns the command's variables.

    A command may use GPUs that this torch cannot, and is then left to find them itself.
    """
    try:
        visible = visible_gpus()
    except CUDA_ERRORS:
        return {}
    taken = reserve(visible, min(count, len(visible)), ProcessGroup(), should_stop)
    return variables_showing(taken)


def variables_showing(indices: Sequence[int]) -> dict[str, str]:
    """The variables with which a child process sees only these of this process's GPUs."""
    # Both count within ROCR_VISIBLE_DEVICES, and HIP reads CUDA's only if its own is not set.
    is_hip = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
    name = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
    listed = os.environ[name].split(",") if name in os.environ else None
    return {name: ",".join(listed[n].strip() if listed else str(n) for n in sorted(indices))}


def _take(name: str) -> bool:
    if name not in _reserved:
        lock = socket.socket(socket.AF_UNIX)
        try:
            # Between its own jobs SLURM decides, and a site may let them share a GPU.
            lock.bind(f"\0longhaul gpu {name} {slurm.own_job_id()}")
        except OSError as error:
            lock.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        _reserved[name] = lock
    return True
