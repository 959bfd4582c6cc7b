"""How much more memory this process may take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# For cgroups of version 2 and 1: their folder, the limit, the use, and the prefix in memory.stat.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def node_memory_free() -> int:
    return int(psutil.virtual_memory().available)


def cgroup_memory_free() -> int | None:
    """Under the tightest limit of a job or a container, if there is one."""
    return min(_free_in_each_cgroup(), default=None)


def in_units(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6)
    return f"{count / size:,.1f} {unit}"


def _free_in_each_cgroup() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        for controller in CGROUP_FILES.keys() & controllers.split(","):
            root, *files = CGROUP_FILES[controller]
            # SLURM sets the limit some levels up, and a container shows only the last level.
            for group in (path := Path(own.lstrip("/")), *path.parents):
                try:
                    yield _free_in(CGROUPS / root / group, *files)
                except (OSError, ValueError):  # it is not there, or its limit is "max"
                    continue


def _free_in(group: Path, limit: str, use: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / use).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The page cache counts as use, but gives way.
    cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return max(free + cache, 0)
