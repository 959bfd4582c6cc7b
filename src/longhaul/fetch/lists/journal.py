"""Appends each downloaded file to its pack's journal at once, so that a kill loses none.

A journal starts with a JSON line that gives its format. Each file follows as a JSON line with its
name, size and sha256, then its bytes. Journals are never repaired: each attempt starts new ones.
"""

import hashlib
import json
import os
import threading
import uuid
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.lists.packs import StoredFile
from longhaul.preemption import Paused
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "journal", 1
JOURNAL_PATTERN = "*.journal"
MAX_OPEN = 32
MAX_LINE_BYTES = 1 << 20


class Journals:
    """The open journals of one attempt. Thread-safe."""

    def __init__(self, work: Path) -> None:
        self._work, self._attempt = work, uuid.uuid4().hex[:8]
        self._open: dict[int, BinaryIO] = {}
        self._sizes: dict[int, int] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def append(
        self, pack: int, name: str, chunks: Iterable[bytes], size: int, sha256: str
    ) -> StoredFile:
        path = self._work / f"{pack:05d}-{self._attempt}.journal"
        line = _line([name, size, sha256])
        # Each system call releases the GIL, and all connections wait for this lock until the thread
        # has it back. So a small file takes one call: the buffer is large, and tell() is not used.
        with self._lock:
            if self._is_closed:
                raise Paused
            if pack not in self._open:
                if len(self._open) == MAX_OPEN:
                    self._open.pop(next(iter(self._open))).close()
                self._open[pack] = path.open("ab", buffering=CHUNK_BYTES)
            stream = self._open[pack]
            # After a failed write, the journal's size is not known.
            start = self._sizes.pop(pack, None) or stream.tell()
            if not start:
                line = _line(stamp(KIND, VERSION)) + line
            stream.write(line)
            stream.writelines(chunks)
            stream.flush()
            offset = start + len(line)
            self._sizes[pack] = offset + size
        return StoredFile(path, offset, size, sha256)

    def discard(self, pack: int) -> None:
        """Delete every attempt's journal of a pack that has been written."""
        with self._lock:
            self._sizes.pop(pack, None)
            if pack in self._open:
                self._open.pop(pack).close()
        for path in self._work.glob(f"{pack:05d}-{JOURNAL_PATTERN}"):
            path.unlink()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for stream in self._open.values():
                # A full disk was already reported by the write that failed.
                with suppress(OSError):
                    stream.close()


def read_journal(path: Path, wanted: Container[str]) -> Iterator[tuple[str, StoredFile]]:
    """Yield the `wanted` files that are intact. A crash may have truncated or garbled the end."""
    garbage = (KeyError, RecursionError, TypeError, ValueError)
    with suppress(FileNotFoundError, *garbage), path.open("rb") as stream:
        unstamp(json.loads(stream.readline(MAX_LINE_BYTES)), KIND, VERSION, path)
        end = os.fstat(stream.fileno()).st_size
        while line := stream.readline(MAX_LINE_BYTES):
            name, size, sha256 = json.loads(line)
            if type(size) is not int or not 0 <= size <= end - stream.tell():
                return
            file = StoredFile(path, stream.tell(), size, sha256)
            if name in wanted and _is_intact(file):
                yield name, file
            stream.seek(file.offset + size)


def _is_intact(file: StoredFile) -> bool:
    digest = hashlib.sha256()
    for chunk in file.chunks():
        digest.update(chunk)
    return digest.hexdigest() == file.sha256


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
