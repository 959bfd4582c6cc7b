"""The versions of libraries that affect rounding. Receipts record them, but keys do not."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

# Module name → the package that provides it.
PACKAGES = {"numpy": "numpy", "scipy": "scipy", "skimage": "scikit-image", "torch": "torch"}
NAMES = ("python", *PACKAGES.values())


def in_use() -> dict[str, str]:
    """Returns the versions of the libraries that this process has imported."""
    used = {PACKAGES[name] for name in PACKAGES if name in sys.modules} | {"python", "numpy"}
    return {name: version for name, version in installed().items() if name in used}


@cache
def installed() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES.values():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def differences(run: Mapping[str, Any]) -> list[str]:
    """Compares a receipt's `run` with this machine, as in "torch 2.6.0 (now 2.13.0)"."""
    now = installed()
    both = (name for name in NAMES if name in run and name in now)
    # Ignore local version suffixes such as +cpu, which not every build reports.
    return [
        f"{name} {run[name]} (now {now[name]})"
        for name in both
        if str(run[name]).partition("+")[0] != now[name].partition("+")[0]
    ]
