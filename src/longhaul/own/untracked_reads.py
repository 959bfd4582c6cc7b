"""Refusing the user's code a file that is in no key, since a change of it would rerun nothing.

Python tells an audit hook of each file that it opens. HDF5 opens its own, so h5py is made to tell;
and a thread is made to remember whose code has started it.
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
# Python reads them to import them, and to quote a line. Imports are followed when planning.
SOURCE_ENDINGS = (".py", ".pyc")
SOURCE_READERS = ("importlib._bootstrap", "linecache", "tokenize")


@dataclass
class _Watch:
    root: Path | None  # the copy of the code
    keyed: list[str]  # files and folders that are in the key, by their real paths
    sha256s: Collection[str]  # of the files in the copy
    began_s: float = field(default_factory=time.time)
    known: set[str] = field(default_factory=set)  # paths that may be read
    fault: LonghaulError | None = None


_watches: list[_Watch] = []
_thread = threading.local()
# The threads that the user's code has started.
_started_by: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()


@contextmanager
def refusing_untracked_reads(
    root: Path | None, keyed: Collection[Path], sha256s: Collection[str]
) -> Iterator[None]:
    _install()
    _watches.append(_Watch(root, [os.path.realpath(path) for path in keyed], sha256s))
    try:
        yield
    finally:
        _watches.pop()


@contextmanager
def reading_as(reference: str) -> Iterator[None]:
    """Around a call of the user's code, which may catch the refusal and go on without the file."""
    outer, _thread.reference = getattr(_thread, "reference", None), reference
    try:
        yield
    finally:
        _thread.reference = outer
        if _watches and _watches[-1].fault:
            raise _watches[-1].fault


@cache
def _install() -> None:
    from h5py import h5f

    def open_hdf5(name: bytes, *others: Any, **named: Any) -> Any:
        sys.audit(HDF5_EVENT, name)
        return plain_open(name, *others, **named)

    def create_hdf5(name: bytes, *others: Any, **named: Any) -> Any:
        sys.audit(HDF5_EVENT, name, os.O_TRUNC)
        return plain_create(name, *others, **named)

    def start(thread: threading.Thread) -> None:
        if reference := _reference():
            _started_by[thread] = reference
        plain_start(thread)

    plain_start, threading.Thread.start = threading.Thread.start, start  # type: ignore[method-assign,assignment]
    plain_open, plain_create = h5f.open, h5f.create
    h5f.open, h5f.create = open_hdf5, create_hdf5
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or getattr(_thread, "is_judging", False):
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
    _thread.is_judging = True
    try:
        for name in names:
            if isinstance(name, str | bytes | os.PathLike):
                _judge(_watches[-1], os.fsdecode(name), flags)
    finally:
        _thread.is_judging = False


def _judge(watch: _Watch, name: str, flags: int) -> None:
    if name in watch.known or (name.endswith(SOURCE_ENDINGS) and _is_read_as_source()):
        return
    if (reader := _reader(watch)) is None:
        return
    # What it makes itself holds nothing from before.
    is_made = flags & (os.O_TRUNC | os.O_EXCL) or (flags & os.O_CREAT and not os.path.exists(name))
    if not is_made and (flags & os.O_WRONLY or not os.path.isfile(name)):
        return
    if is_made or _is_tracked(watch, name):
        watch.known.add(name)
        return
    watch.fault = LonghaulError(
        f"{reader} reads {name}, which is in no key, so a change of it would rerun nothing. List "
        "it under `code`, beside `params`; or under the dataset's `files`, and take it from there. "
        "Keep a cache of your own in ~/.cache."
    )
    raise watch.fault


def _reader(watch: _Watch) -> str | None:
    """The user's line that is opening a file, or else the code that was called. None for ours."""
    for frame, line in traceback.walk_stack(sys._getframe()) if watch.root else ():
        if (file := frame.f_code.co_filename).startswith(f"{watch.root}{os.sep}"):
            return f"{os.path.relpath(file, watch.root)}, line {line},"
    return _reference()


def _reference() -> str | None:
    return getattr(_thread, "reference", None) or _started_by.get(threading.current_thread())


def _is_read_as_source() -> bool:
    frames = islice(traceback.walk_stack(sys._getframe()), 6)
    return any(str(f.f_globals.get("__name__")).startswith(SOURCE_READERS) for f, _ in frames)


def _words(command: Any) -> tuple[str, ...]:
    return tuple(re.findall(r"""[^\s"';&|<>()]+""", re.sub(r">\s*\S+", "", os.fsdecode(command))))


def _is_tracked(watch: _Watch, name: str) -> bool:
    path = Path(os.path.realpath(name))
    is_keyed = any(each.is_relative_to(place) for each in _ways_to(name) for place in watch.keyed)
    if is_keyed or is_system_file(Path(name)):
        return True
    with suppress(OSError):
        # As a program that it has started may leave one.
        is_scratch = any(map(path.is_relative_to, (tempfile.gettempdir(), "/dev/shm")))
        if is_scratch and path.stat().st_ctime >= watch.began_s:
            return True
        return durable.file_digest(path) in watch.sha256s
    return True


def _ways_to(name: str) -> Iterator[Path]:
    """A folder that is in the key may hold links that lead out of it."""
    path = Path(os.path.abspath(name))
    for above in (path, *path.parents):
        yield Path(os.path.realpath(above), path.relative_to(above))
