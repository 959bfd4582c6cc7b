"""Telling which writer a file is from, and deleting the files that no manifest will list."""

import os
import re
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards.commit import void_drafts
from longhaul.shards.dataset import Folder
from longhaul.shards.format import MANIFEST_NAME
from longhaul.shards.manifest import read_manifest
from longhaul.shards.options import writing_to

_OWNED = re.compile(
    r"\.writing-(?P<marker>[0-9a-f]{12})"
    r"|.+-(?P<file>[0-9a-f]{12})-(\d{5,}\.h5|splits-[0-9a-f]{16}\.npy)(\.[0-9a-f]{12}\.unfinished)?"
)


def new_writer() -> str:
    """An id for the names of one write's files, so that none is ever used twice."""
    return uuid.uuid4().hex[:12]


def marker(folder: Path, writer: str) -> Path:
    """Exists from before a writer's first file until after its commit, which it is needed for."""
    return folder / f".writing-{writer}"


def check_not_abandoned(folder: Path, writer: str) -> None:
    if not marker(folder, writer).exists():
        raise LonghaulError(
            f"{folder}: a clean-up removed this write's files, and nothing was added. "
            "Write again, and give clean() a longer abandoned_after_s."
        )


def discard(folder: Path, writer: str) -> None:
    """Delete the files of a write that has not been committed, its marker last."""
    with suppress(OSError):
        own = _files_by_writer(folder)[writer]
        for path in sorted(own, key=marker(folder, writer).__eq__):
            path.unlink(missing_ok=True)


def _files_by_writer(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for name in os.listdir(folder):
        if match := _OWNED.fullmatch(name):
            found[match["marker"] or match["file"]].append(folder / name)
    return found


def clean(folder: Folder, *, abandoned_after_s: float = 86400) -> list[Path]:
    """Delete replaced shards, and what killed writers left. Return the files deleted.

    A write that has touched no file for `abandoned_after_s` is taken for dead. If it is not, it
    fails and adds nothing. Readers that opened the dataset before a refresh lose their shards.
    """
    folder = local_path(folder)
    if not folder.is_dir():
        raise LonghaulError(f"{folder} is not a folder. Check its name.")
    if (folder / MANIFEST_NAME).exists():
        read_manifest(folder)  # so that nothing is touched under a newer format
    unused, unfinished = set[Path](), set[Path]()
    for writer, paths in _files_by_writer(folder).items():
        if not marker(folder, writer).exists():
            unused |= set(paths)
        elif _idle_s(paths) >= abandoned_after_s:
            marker(folder, writer).unlink(missing_ok=True)
            unfinished |= set(paths)
    # None of those writers can commit after this, so the manifest lists all that they will keep.
    void_drafts(folder)
    if (folder / MANIFEST_NAME).exists() or unused:
        # Finished shards without a manifest are an error here: they may be all that is left.
        manifest = read_manifest(folder)
        unused |= unfinished | {folder / name for name in manifest.replaced}
        unused -= {folder / name for name in manifest.files}
    else:
        unused = unfinished
    deleted = []
    for path in sorted(unused):
        with writing_to(folder), suppress(FileNotFoundError):
            path.unlink()
            deleted.append(path)
    return deleted


def _idle_s(paths: list[Path]) -> float:
    try:
        return max(time.time() - max(path.stat().st_mtime for path in paths), 0)
    except FileNotFoundError:
        return 0
