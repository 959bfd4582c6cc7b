"""Measures how much memory is free on the node, and under this process's cgroup limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the subfolder, the limit file, the usage file and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def node_memory_free() -> int:
    return int(psutil.virtual_memory().available)


def cgroup_memory_free() -> int | None:
    """Return the bytes free under the tightest job or container limit, or None if there is none."""
    return min(_free_in_each_cgroup(), default=None)


def format_bytes(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6)
    return f"{count / size:,.1f} {unit}"


def _free_in_each_cgroup() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own_path = line.split(":", 2)
        for controller in CGROUP_FILES.keys() & controllers.split(","):
            root, *files = CGROUP_FILES[controller]
            # SLURM sets the limit on an ancestor cgroup, and a container sees only its own level.
            for group in (path := Path(own_path.lstrip("/")), *path.parents):
                try:
                    yield _free_in(CGROUPS / root / group, *files)
                except (OSError, ValueError):  # the cgroup is absent, or its limit is "max"
                    continue


def _free_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The page cache counts as usage, but the kernel can reclaim it.
    cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return max(free + cache, 0)
