"""Measures disk usage in a store, where hard links give one file many names."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

Inode = tuple[int, int]


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def files_in(path: Path | str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields a file, or all files under a folder. Skips symlinks' targets and unreadable paths."""
    with suppress(OSError):
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield str(path), status
            return
        for name in os.listdir(path):
            yield from files_in(f"{path}/{name}")


def disk_usage(paths: Iterable[Path]) -> dict[Path, int]:
    """Returns the bytes under each path. A hard-linked file counts for the first path only."""
    seen, sizes = set[Inode](), {}
    for path in paths:
        files = {inode_of(s): s.st_size for _, s in files_in(path)}
        sizes[path] = sum(size for inode, size in files.items() if inode not in seen)
        seen.update(files)
    return sizes


def sizes_freed(paths: Sequence[Path]) -> dict[Path, int]:
    """Returns the bytes that deleting each path frees. Files linked from elsewhere free none."""
    names, first = Counter[Inode](), dict[Inode, tuple[Path, os.stat_result]]()
    for path in paths:
        for _, status in files_in(path):
            names[inode_of(status)] += 1
            first.setdefault(inode_of(status), (path, status))
    sizes = dict.fromkeys(paths, 0)
    for inode, (path, status) in first.items():
        sizes[path] += status.st_size if names[inode] >= status.st_nlink else 0
    return sizes


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
