"""Chooses the device and the precision, and makes computation deterministic."""

import ctypes
import logging
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from longhaul.errors import LonghaulError
from longhaul.job import Job
from longhaul.store.receipt import NONDETERMINISTIC
from longhaul.training.distributed import ProcessGroup
from longhaul.training.gpus import (
    CUDA_ERRORS,
    refuse_too_few,
    reserve,
    slurm_has_given_gpus,
    visible_gpus,
)

log = logging.getLogger(__name__)

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CPU_INFO = Path("/proc/cpuinfo")
BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


def open_job_device(
    job: Job, ranks: ProcessGroup | None = None, asked_by: str = ""
) -> torch.device:
    """As `open_device`, for a stage. It waits for a GPU that no other job or rank has."""
    options, group = job.options, ranks or ProcessGroup()
    experiment, gpus = options.get("experiment", ""), options.get("gpus") or 0

    def pick(visible: list[str]) -> int | None:
        if not group.any(bool(visible)):
            return None
        refuse_too_few(visible, group, f"experiments.{experiment}.resources")
        return reserve(visible, 1, group, job.preemption.should_stop)[0]

    _set_up(job.threads, is_strict=NONDETERMINISTIC not in options)
    return _choose_device(experiment, options["device"], gpus, asked_by, pick, group)


def open_device(
    experiment: str, wanted: str, gpus: int, threads: int, asked_by: str = ""
) -> torch.device:
    """Choose the device, and set this process up to compute on it. It reserves no GPU.

    `asked_by` names the setting behind `wanted`, if that is not the experiment's.
    """
    _set_up(threads, is_strict=True)
    return _choose_device(
        experiment, wanted, gpus, asked_by, lambda visible: 0 if visible else None, ProcessGroup()
    )


def _choose_device(
    experiment: str,
    wanted: str,
    gpus: int,
    asked_by: str,
    pick: Callable[[list[str]], int | None],
    ranks: ProcessGroup,
) -> torch.device:
    """CUDA where there is one. A GPU that was asked for is never replaced by the CPU."""
    if wanted == "cpu":
        return torch.device("cpu")
    setting = asked_by or f"experiments.{experiment}.train.device"
    if gpus and not asked_by:
        demand = f"experiments.{experiment}.resources.gpus asks for a GPU", "remove that setting"
    elif wanted == "cuda":
        demand = f"{setting} asks for a GPU", "set it to cpu"
    elif gpus or slurm_has_given_gpus():
        demand = "This job was given a GPU", f"set {setting} to cpu"
    else:
        demand = None

    def give_up(error: Exception) -> None:
        reason = _reason(error)
        # One rank cannot compute on the CPU while the others reduce on their GPUs.
        if demand or (visible and ranks.count > 1):
            what, fix = demand or ("Each rank needs a GPU", f"set {setting} to cpu")
            raise LonghaulError(
                f"{what}, but none can be used: {reason}. To run on the CPU instead, {fix}."
            ) from None
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            log.warning("This job runs on the CPU, since no GPU can be used: %s.", reason)

    visible: list[str] = []
    try:
        visible = visible_gpus()
    except CUDA_ERRORS as error:
        give_up(error)
    if (index := pick(visible)) is None:
        return torch.device("cpu")
    try:
        _start_on(index)
    except CUDA_ERRORS as error:
        give_up(error)
        return torch.device("cpu")
    return torch.device("cuda", index)


def gpu_fault() -> str | None:
    """Why no GPU can be used here, in the driver's words. It reserves none, and never waits."""
    try:
        visible_gpus()
        _start_on(0)
    except CUDA_ERRORS as error:
        return _reason(error)
    return None


def _start_on(index: int) -> None:
    torch.cuda.set_device(index)
    # A build without kernels for this GPU fails only when it first runs one.
    torch.ones(1, device="cuda").sum().item()


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _set_up(threads: int, *, is_strict: bool) -> None:
    _make_repeatable(threads, is_strict)
    _keep_freed_memory()


def _make_repeatable(threads: int, is_strict: bool) -> None:
    # cuBLAS reads this when it starts, and is not deterministic without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # As `use_deterministic_algorithms`, which takes seconds to import the compiler and tell it.
    torch.set_deterministic_debug_mode("error" if is_strict else "warn")
    if not is_strict:  # The job's log has said so once.
        warnings.filterwarnings("ignore", ".*use_deterministic_algorithms")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    # TF32 for convolutions alone: the physics layer is matrix products, which need every bit.
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    torch.set_num_threads(threads)


@contextmanager
def without_tf32() -> Iterator[None]:
    """For comparing outputs: TF32 keeps three digits, and cuDNN uses it for some shapes only."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _keep_freed_memory() -> None:
    """Otherwise glibc returns each step's activations to the kernel, which zeroes them again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = HALF_TYPES.get(precision_on(device, precision))
    return torch.autocast(device.type, half, enabled=half is not None)


def precision_on(device: torch.device, wanted: str) -> str:
    """`auto` is bf16 only where the hardware computes in it. Emulated, it is far slower."""
    if wanted != "auto":
        return wanted
    return "bf16" if _has_bf16(device) else "float32"


@cache
def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    with suppress(OSError):
        return not BF16_FLAGS.isdisjoint(CPU_INFO.read_text().split())
    return False


def describe_device(device: torch.device, precision: str) -> dict[str, str]:
    """What the receipt records, since it changes the rounding."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    used = precision_on(device, precision)
    return {"device": name, "precision": used, "torch": str(torch.__version__)}
