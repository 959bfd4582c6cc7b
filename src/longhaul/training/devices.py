"""Chooses the device and the precision, and makes computation deterministic."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from longhaul.errors import LonghaulError

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CPU_INFO = Path("/proc/cpuinfo")
BF16_FLAGS = {"avx512_bf16", "amx_bf16"}


def open_device(
    experiment: str, wanted: str, gpus: int, threads: int, local_rank: int = 0, asked_by: str = ""
) -> torch.device:
    """Choose the device, and set this process up to compute on it.

    `asked_by` names the setting behind `wanted`, if that is not the experiment's.
    """
    key = f"experiments.{experiment}.{'resources.gpus' if gpus else 'train.device'}"
    device = _choose_device(asked_by or key, wanted, gpus, local_rank)
    _make_repeatable(threads)
    _keep_freed_memory()
    return device


def _choose_device(key: str, wanted: str, gpus: int, local_rank: int) -> torch.device:
    """CUDA where there is one. A GPU that was asked for is never replaced by the CPU."""
    if wanted == "cpu":
        return torch.device("cpu")
    fault = _cuda_fault(local_rank)
    if fault is None:
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda" or gpus:
        raise LonghaulError(
            f"{key} asks for a GPU, but {fault}. Or remove that setting, to run on the CPU."
        )
    return torch.device("cpu")


def _cuda_fault(local_rank: int) -> str | None:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build (envs/cuda.yaml)"
    if not torch.cuda.is_available():
        return "CUDA finds none. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    try:
        # A launcher may show each rank all the node's GPUs, or only its own.
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        return f"it cannot be used ({str(error).splitlines()[0]}). Check the driver"
    return None


def _make_repeatable(threads: int) -> None:
    # cuBLAS reads this when it starts, and is not deterministic without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # As `use_deterministic_algorithms`, which takes seconds to import the compiler and tell it.
    torch.set_deterministic_debug_mode("error")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    # TF32 for convolutions alone: the physics layer is matrix products, which need every bit.
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    torch.set_num_threads(threads)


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
