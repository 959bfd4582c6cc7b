"""Noticing that the user's code reads a file of the project that is in no key."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

# The copy whose code is running, and the paths that it has been warned of.
_watched: list[tuple[str, set[str]]] = []


@contextmanager
def warning_of_strays(root: Path | None) -> Iterator[None]:
    """Of files that code below `root` opens by a relative path. C libraries' go unseen."""
    if root is None:
        yield
        return
    _install()
    _watched.append((f"{root}{os.sep}", set()))
    try:
        yield
    finally:
        _watched.pop()


@cache
def _install() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watched or isinstance(arguments[0], int):
        return
    (root, warned), path = _watched[-1], os.fsdecode(arguments[0])
    is_written = arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_written or os.path.isabs(path) or path in warned or not os.path.isfile(path):
        return
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(root):
            warned.add(path)
            log.warning(
                "%s, line %d, reads %s, which is in no key, so a change of it will rerun nothing. "
                "List it under `code`, and open it by Path(__file__).parent; or take it from a "
                "dataset's `files`.",
                frame.f_code.co_filename.removeprefix(root),
                line,
                path,
            )
            return
