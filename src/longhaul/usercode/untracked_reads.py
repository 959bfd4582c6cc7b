"""Stops the user's code from reading files that are in no key, whose changes would go unnoticed.

An audit hook sees every file that Python opens. HDF5 opens files in C, so h5py is patched to raise
an audit event. `Thread.start` is patched to record which user code started each thread.
"""

import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.store.system_files import is_system_file

HDF5_EVENT = "longhaul.hdf5_open"
# Python reads source files for imports and tracebacks. Planning has already keyed the imports.
SOURCE_SUFFIXES = (".py", ".pyc")
SOURCE_READERS = ("importlib._bootstrap", "linecache", "tokenize")


@dataclass
class _Monitor:
    root: Path | None  # the frozen copy of the code
    keyed: list[str]  # real paths of the files and folders in the key
    sha256s: Collection[str]  # of the files in the frozen copy
    began_s: float = field(default_factory=time.time)
    allowed: set[str] = field(default_factory=set)  # paths already found to be allowed
    error: LonghaulError | None = None


_monitors: list[_Monitor] = []
_thread = threading.local()
# The threads that the user's code has started.
_started_by: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()


@contextmanager
def refusing_untracked_reads(
    root: Path | None, keyed: Collection[Path], sha256s: Collection[str]
) -> Iterator[None]:
    _install_hooks()
    _monitors.append(_Monitor(root, [os.path.realpath(path) for path in keyed], sha256s))
    try:
        yield
    finally:
        _monitors.pop()


@contextmanager
def reading_as(reference: str) -> Iterator[None]:
    """Wraps a call of the user's code.

    Raises again after an untracked read, since the code may have caught the error and continued
    without the file.
    """
    outer, _thread.reference = getattr(_thread, "reference", None), reference
    try:
        yield
    finally:
        _thread.reference = outer
        if _monitors and _monitors[-1].error:
            raise _monitors[-1].error


@cache
def _install_hooks() -> None:
    from h5py import h5f

    def open_hdf5(name: bytes, *args: Any, **kwargs: Any) -> Any:
        sys.audit(HDF5_EVENT, name)
        return original_open(name, *args, **kwargs)

    def create_hdf5(name: bytes, *args: Any, **kwargs: Any) -> Any:
        sys.audit(HDF5_EVENT, name, os.O_TRUNC)
        return original_create(name, *args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if reference := _reference():
            _started_by[thread] = reference
        original_start(thread)

    original_start, threading.Thread.start = threading.Thread.start, start  # type: ignore[method-assign,assignment]
    original_open, original_create = h5f.open, h5f.create
    h5f.open, h5f.create = open_hdf5, create_hdf5
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _monitors or getattr(_thread, "is_checking", False):
        return
    if event == "open":
        names, flags = arguments[:1], arguments[2]
    elif event in (HDF5_EVENT, "sqlite3.connect"):
        names, flags = arguments[:1], sum(arguments[1:])
    elif event == "subprocess.Popen" and isinstance(arguments[1], list | tuple):
        words = arguments[1][1:]
        # After -c comes a shell's whole command.
        names, flags = (*words, *(_words(words[-1]) if "-c" in words else ())), 0
    elif event == "os.system":
        names, flags = _words(arguments[0]), 0
    else:
        return
    _thread.is_checking = True
    try:
        for name in names:
            if isinstance(name, str | bytes | os.PathLike):
                _check_open(_monitors[-1], os.fsdecode(name), flags)
    finally:
        _thread.is_checking = False


def _check_open(monitor: _Monitor, name: str, flags: int) -> None:
    if name in monitor.allowed or (name.endswith(SOURCE_SUFFIXES) and _is_read_as_source()):
        return
    if (reader := _reader(monitor)) is None:
        return
    # A file that the code creates or truncates holds no earlier data.
    is_created = flags & (os.O_TRUNC | os.O_EXCL) or (
        flags & os.O_CREAT and not os.path.exists(name)
    )
    if not is_created and (flags & os.O_WRONLY or not os.path.isfile(name)):
        return
    if is_created or _is_tracked(monitor, name):
        monitor.allowed.add(name)
        return
    monitor.error = LonghaulError(
        f"{reader} reads {name}, which is not tracked, so editing it would rerun nothing. List "
        "it under `code`, beside `params`, or read it from the dataset's `files`. If it is a "
        "cache, keep it in ~/.cache."
    )
    raise monitor.error


def _reader(monitor: _Monitor) -> str | None:
    """Names the user's line that is opening a file, or else the user code that was called.

    Returns None if longhaul is opening it.
    """
    for frame, line in traceback.walk_stack(sys._getframe()) if monitor.root else ():
        if (file := frame.f_code.co_filename).startswith(f"{monitor.root}{os.sep}"):
            return f"{os.path.relpath(file, monitor.root)}, line {line},"
    return _reference()


def _reference() -> str | None:
    return getattr(_thread, "reference", None) or _started_by.get(threading.current_thread())


def _is_read_as_source() -> bool:
    frames = islice(traceback.walk_stack(sys._getframe()), 6)
    return any(str(f.f_globals.get("__name__")).startswith(SOURCE_READERS) for f, _ in frames)


def _words(command: Any) -> tuple[str, ...]:
    return tuple(re.findall(r"""[^\s"';&|<>()]+""", re.sub(r">\s*\S+", "", os.fsdecode(command))))


def _is_tracked(monitor: _Monitor, name: str) -> bool:
    path = Path(os.path.realpath(name))
    is_keyed = any(
        each.is_relative_to(place) for each in _resolutions(name) for place in monitor.keyed
    )
    if is_keyed or is_system_file(Path(name)):
        return True
    with suppress(OSError):
        # A subprocess of the user's code may have written a temporary file.
        is_scratch = any(map(path.is_relative_to, (tempfile.gettempdir(), "/dev/shm")))
        if is_scratch and path.stat().st_ctime >= monitor.began_s:
            return True
        return durable.file_digest(path) in monitor.sha256s
    return True


def _resolutions(name: str) -> Iterator[Path]:
    """Yields the path with each prefix resolved in turn, since a keyed folder may hold symlinks
    that point outside it."""
    path = Path(os.path.abspath(name))
    for above in (path, *path.parents):
        yield Path(os.path.realpath(above), path.relative_to(above))
