"""Writing files so that a crash leaves the old content or the new, never a part of either."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNFINISHED_SUFFIX = ".unfinished"


def flush(path: Path) -> None:
    """Force a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, guard: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield a name to write to, then flush that file and rename it to `path`.

    `guard` runs just before the rename, and raises to prevent it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}{UNFINISHED_SUFFIX}")
    try:
        yield aside
        flush(aside)
        if guard:
            guard()
        aside.replace(path)
        flush(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Delete what killed writers left in `folder`. Only its sole writer may call this."""
    for leftover in folder.glob(f".*{UNFINISHED_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def write_json(path: Path, value: Any, guard: Callable[[], None] | None = None) -> None:
    text = json.dumps(value, indent=2, allow_nan=False) + "\n"
    with replacing(path, guard) as aside:
        aside.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a file that we wrote, or None if it has been purged, emptied or cut."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name; copy it where hard links are refused."""
    with replacing(target) as aside:
        try:
            os.link(source, aside)
        except OSError:
            shutil.copyfile(source, aside)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def has_size(path: Path, size: int) -> bool:
    try:
        return path.stat().st_size == size
    except (FileNotFoundError, NotADirectoryError):
        return False
