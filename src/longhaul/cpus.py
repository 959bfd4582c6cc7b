"""How many cores this process may use, and how its idle threads wait."""

import math
import os
from collections.abc import Iterator

from longhaul import cgroups

# The quota and its period, in microseconds. Cgroup v2 has both in one file.
QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
SPIN_COUNT = 10_000

_our_variables: set[str] = set()


def available() -> int:
    """The cores in the CPU affinity, or fewer if a cgroup's quota allows less time than that."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    for version, group in cgroups.folders("cpu"):
        try:
            text = " ".join((group / name).read_text() for name in QUOTA_FILES[version])
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # the cgroup is absent, or its quota is "max"
            continue
        if quota > 0:
            yield math.ceil(quota / period)


def limit_spinning() -> None:
    """Make OpenMP's idle threads sleep sooner, unless the user has chosen how they wait.

    They spin for milliseconds by default. On a busy machine that uses up their share of the core,
    and every parallel region then waits for the scheduler. Call this before torch is imported,
    since OpenMP reads its variables as it loads.
    """
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
        _our_variables.add("GOMP_SPINCOUNT")


def environment_for_commands() -> dict[str, str]:
    """Without the limit on spinning, so that a user's program runs as it does outside longhaul."""
    return {name: value for name, value in os.environ.items() if name not in _our_variables}
