"""Writes the extracted files and folders."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from longhaul.durable import flush
from longhaul.fetch.compression import read_range
from longhaul.fetch.unpacking.budget import Budget
from longhaul.fetch.unpacking.names import MAX_PATH_PARTS, check_length, name_clash_error
from longhaul.fetch.unpacking.state import State

ROOT = "files"
SPOOL = "outermost.zip"

_FLUSH_THREADS = 8


class Tree:
    """The output tree. Paths are relative and validated, and none is written twice.

    `folder` must hold exactly what `state` lists. `tick` is called for each chunk, and may call
    `flush`.
    """

    def __init__(
        self, folder: Path, state: State, budget: Budget, tick: Callable[[], None]
    ) -> None:
        self.folder, self.root, self.contents = folder, folder / ROOT, state.contents
        # The sizes of files that are being written, or that an earlier attempt started.
        self.begun = dict(state.begun)
        self.links: set[str] = set()
        self._budget, self._tick = budget, tick
        self._begun_folders = {parent for name in self.begun for parent in parents(name)}
        self._unflushed = {"", ROOT}
        self._writing: BinaryIO | None = None

    def add_folder(self, path: str) -> None:
        folders = self.contents.folders
        if path in folders:
            return
        with self._creating(path) as name:
            (self.folder / name).mkdir(exist_ok=name in self._begun_folders)
        folders[path] = None
        # Implied parent folders are not members, but cost as much, so they are limited too.
        if len(folders) > self._budget.max_members + MAX_PATH_PARTS:
            raise self._budget.too_many_members()

    def add_new_folder(self, path: str) -> None:
        if path in self.contents.folders:
            raise name_clash_error(path)
        self.add_folder(path)

    def add_file(self, path: str, chunks: Iterable[bytes], start: int = 0) -> None:
        """Write a file. `chunks` begin at offset `start`; an earlier attempt wrote the rest."""
        digest = hashlib.sha256()
        with self._creating(path) as name:
            if start:
                with (self.folder / name).open("rb") as file:
                    for chunk in read_range(file, 0, start):
                        digest.update(chunk)
                        self._tick()
            self.write(name, chunks, start, digest.update)
        self.contents.files[path] = (self.begun.pop(name), digest.hexdigest())

    def write(
        self,
        name: str,
        chunks: Iterable[bytes],
        start: int,
        on_chunk: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        """Write the part of `chunks` that the file lacks. `name` is relative to `self.folder`."""
        with (self.folder / name).open("r+b" if name in self.begun else "xb") as file:
            file.seek(self.begun.setdefault(name, 0))
            self._writing, at = file, start
            self._unflushed.add(name)
            self._budget.spend(size=start)
            for chunk in chunks:
                self._budget.spend(size=len(chunk))
                on_chunk(chunk)
                if (already_written := self.begun[name] - at) < len(chunk):
                    self.begun[name] += file.write(memoryview(chunk)[already_written:])
                    self._unflushed.add(name)
                at += len(chunk)
                self._tick()
            self._writing = None

    def add_link(self, path: str, original: str) -> None:
        # Some file systems have no hard links, and all limit their number.
        with suppress(OSError), self._creating(path) as name:
            if name not in self.begun:
                os.link(self.root / original, self.folder / name)
                self.contents.files[path] = self.contents.files[original]
                self.links.add(path)
                return
        with (self.root / original).open("rb") as file:
            self.add_file(path, read_range(file, 0, self.contents.files[original][0]))

    def flush(self) -> None:
        """Fsync everything that has changed since the last call."""
        if self._writing:
            self._writing.flush()
        names = list(self._unflushed)

        def flush_share(first: int) -> None:
            for name in names[first::_FLUSH_THREADS]:
                flush(self.folder / name)

        # Each fsync waits for the disk, which can serve several at once.
        with ThreadPoolExecutor(_FLUSH_THREADS) as pool:
            list(pool.map(flush_share, range(min(_FLUSH_THREADS, len(names)))))
        self._unflushed.clear()

    @contextmanager
    def _creating(self, path: str) -> Iterator[str]:
        check_length(path)
        self.add_folder(posixpath.dirname(path))
        name = in_root(path)
        self._unflushed.add(posixpath.dirname(name))
        try:
            yield name
        except FileExistsError:
            raise name_clash_error(path) from None
        self._unflushed.add(name)


def in_root(path: str) -> str:
    return f"{ROOT}/{path}" if path else ROOT


def parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name
