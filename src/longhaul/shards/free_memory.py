"""Measures how much memory is free on the node, and under this process's cgroup limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from longhaul import cgroups

# By cgroup version: the limit file, the usage file and the prefix in memory.stat.
CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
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
    for version, group in cgroups.folders("memory"):
        try:
            yield _free_in(group, *CGROUP_FILES[version])
        except (OSError, ValueError):  # the cgroup is absent, or its limit is "max"
            continue


def _free_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # The page cache counts as usage, but the kernel can reclaim it.
    cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return max(free + cache, 0)
