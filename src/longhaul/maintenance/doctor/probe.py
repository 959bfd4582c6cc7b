"""Runs in a job's environment, and prints what it finds there as one line of JSON."""

import importlib
import json
import platform
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

# Distinguishes the report from what the setup lines or a container print.
PREFIX = "@longhaul "


def main(request: str) -> None:
    asked = json.loads(request)
    report: dict[str, Any] = {"python": f"Python {platform.python_version()} ({sys.executable})"}
    report["versions"] = {}
    for name in asked["packages"]:
        with suppress(metadata.PackageNotFoundError):
            report["versions"][name] = metadata.version(name)
    try:
        for module in asked["modules"]:
            importlib.import_module(module)
        if asked["gpu"]:
            report["gpu"] = _gpu()
    except Exception as error:  # A broken library may raise anything.
        report["error"] = f"{type(error).__name__}: {error}"
    print(PREFIX + json.dumps(report))


def _gpu() -> dict[str, Any]:
    import torch

    from longhaul.training.devices import gpu_fault
    from longhaul.training.gpus import slurm_has_given_gpus

    fault, is_built = gpu_fault(), bool(torch.version.cuda or torch.version.hip)
    return {
        "torch": str(torch.__version__),
        "is_built": is_built,
        # As `torch.cuda.get_arch_list`, which is empty on a node that has no GPU.
        "architectures": (torch._C._cuda_getArchFlags() or "").split() if is_built else [],
        "fault": fault,
        "is_allocated": slurm_has_given_gpus(),
        "names": [
            torch.cuda.get_device_name(n) for n in range(0 if fault else torch.cuda.device_count())
        ],
    }
