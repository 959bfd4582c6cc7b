"""Tracks which write each file belongs to, and deletes files that no manifest will list."""

import os
import re
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards.commit import delete_drafts
from longhaul.shards.dataset import Folder
from longhaul.shards.format import MANIFEST_NAME
from longhaul.shards.manifest import read_manifest
from longhaul.shards.options import writing_to

_WRITER_FILE = re.compile(
    r"\.writing-(?P<marker>[0-9a-f]{12})"
    r"|.+-(?P<file>[0-9a-f]{12})-(\d{5,}\.h5|splits-[0-9a-f]{16}\.npy)(\.[0-9a-f]{12}\.unfinished)?"
)


def new_writer_id() -> str:
    """Return a unique id for one write. It goes in the file names, so no name is ever reused."""
    return uuid.uuid4().hex[:12]


def marker_path(folder: Path, writer: str) -> Path:
    """Return the path of the marker file that shows a write is in progress.

    It is created before the write's first file and removed after its commit. The commit fails if
    the marker is gone.
    """
    return folder / f".writing-{writer}"


def check_not_abandoned(folder: Path, writer: str) -> None:
    if not marker_path(folder, writer).exists():
        raise LonghaulError(
            f"{folder}: a clean-up removed this write's files, and nothing was added. "
            "Write again, and give clean() a longer abandoned_after_s."
        )


def discard(folder: Path, writer: str) -> None:
    """Delete the files of an uncommitted write. The marker goes last."""
    with suppress(OSError):
        own = _files_by_writer(folder)[writer]
        for path in sorted(own, key=marker_path(folder, writer).__eq__):
            path.unlink(missing_ok=True)


def _files_by_writer(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for name in os.listdir(folder):
        if match := _WRITER_FILE.fullmatch(name):
            found[match["marker"] or match["file"]].append(folder / name)
    return found


def clean(folder: Folder, *, abandoned_after_s: float = 86400) -> list[Path]:
    """Delete replaced shards and the leftovers of killed writers. Return the deleted files.

    A write that has touched no file for `abandoned_after_s` is assumed dead. If it is still alive,
    it fails and adds nothing. Readers opened before a refresh lose their shards.
    """
    folder = local_path(folder)
    if not folder.is_dir():
        raise LonghaulError(f"{folder} is not a folder. Check its name.")
    if (folder / MANIFEST_NAME).exists():
        read_manifest(folder)  # raises on a newer format, before anything is deleted
    unused, unfinished = set[Path](), set[Path]()
    for writer, paths in _files_by_writer(folder).items():
        if not marker_path(folder, writer).exists():
            unused |= set(paths)
        elif _idle_s(paths) >= abandoned_after_s:
            marker_path(folder, writer).unlink(missing_ok=True)
            unfinished |= set(paths)
    # After this none of those writers can commit, so any of their files that are still needed are
    # in the manifest.
    delete_drafts(folder)
    if (folder / MANIFEST_NAME).exists() or unused:
        # If there are finished shards but no manifest, this raises: they may be the only copy.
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
