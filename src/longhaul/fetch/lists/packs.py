"""Packs: plain tar files of consecutive files of a list, each with a JSON index beside it."""

import hashlib
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "pack", 1
INDEX_PATTERN = "pack-*.json"
# The disk then works during the download, and the last fsync has little left to do.
SYNC_EVERY_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class StoredFile:
    """The location and checksum of a downloaded file, in a pack or a journal."""

    path: Path
    offset: int
    size: int
    sha256: str

    def chunks(self) -> Iterator[bytes]:
        descriptor, at, end = os.open(self.path, os.O_RDONLY), self.offset, self.offset + self.size
        try:
            while at < end and (chunk := os.pread(descriptor, min(end - at, CHUNK_BYTES), at)):
                at += len(chunk)
                yield chunk
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class Pack:
    path: Path
    sha256: str
    files: dict[str, StoredFile | str]  # by name; a str says why the download failed

    @property
    def index(self) -> Path:
        return self.path.with_suffix(".json")

    @property
    def is_complete(self) -> bool:
        return all(isinstance(file, StoredFile) for file in self.files.values())


def pack_path(folder: Path, number: int) -> Path:
    return folder / f"pack-{number:05d}.tar"


def read_pack(index: Path) -> Pack | None:
    """Read a pack's index. Return None if the pack or the index is missing or damaged."""
    path, stored = index.with_suffix(".tar"), durable.read_json(index)
    with suppress(KeyError, TypeError, ValueError):
        match stored and unstamp(stored, KIND, VERSION, index):
            case {"size": int(size), "sha256": str(sha256), "files": [_, *_] as entries}:
                if durable.has_size(path, size):
                    return Pack(
                        path, sha256, dict(_parse_entry(path, size, each) for each in entries)
                    )
    return None


def _parse_entry(path: Path, pack_size: int, entry: Any) -> tuple[str, StoredFile | str]:
    match entry:
        case {"name": str(name), "fault": str(problem)} if problem:
            return name, problem
        case {"name": str(name), "offset": int(at), "size": int(size), "sha256": str(sha256)}:
            if 0 <= at <= at + size <= pack_size:
                return name, StoredFile(path, at, size, sha256)
    raise ValueError


def write_pack(
    path: Path,
    first_number: int,
    files: Iterable[tuple[str, StoredFile | str]],
    guard: Callable[[], None],
    between_files: Callable[[], None],
) -> Pack:
    """Write a pack and its index. The bytes do not depend on the order of the downloads."""
    entries: list[dict[str, Any]] = []
    digest, size, synced = hashlib.sha256(), 0, 0
    # Few system calls: after each, this thread queues for the GIL with all the connections.
    with durable.replacing(path, guard) as temporary, temporary.open("wb", CHUNK_BYTES) as stream:

        def write(chunk: bytes) -> None:
            nonlocal size
            digest.update(chunk)
            size += stream.write(chunk)

        for number, (name, file) in enumerate(files, first_number):
            between_files()
            if isinstance(file, str):
                entries.append({"name": name, "fault": file})
                continue
            write(_header(number, name, file.size))
            location = {"offset": size, "size": file.size, "sha256": file.sha256}
            entries.append({"name": name} | location)
            for chunk in _verified(file):
                write(chunk)
            write(bytes(-file.size % tarfile.BLOCKSIZE))
            if size >= synced + SYNC_EVERY_BYTES:
                os.fsync(stream.fileno())
                synced = size
        write(bytes(2 * tarfile.BLOCKSIZE))
        record = {"size": size, "sha256": digest.hexdigest()}
    index = path.with_suffix(".json")
    durable.write_json(index, stamp(KIND, VERSION) | record | {"files": entries}, guard)
    return _read_back(index)


def link_pack(pack: Pack, path: Path) -> Pack:
    durable.link_or_copy(pack.path, path)
    durable.link_or_copy(pack.index, path.with_suffix(".json"))
    return _read_back(path.with_suffix(".json"))


def _read_back(index: Path) -> Pack:
    pack = read_pack(index)
    if pack is None:
        raise LonghaulError(f"{index} was deleted as it was written. Run the same command again.")
    return pack


def _header(number: int, name: str, size: int) -> bytes:
    # The number distinguishes URLs that end in the same file name.
    ending = re.sub(r"[^\w.-]", "_", name.partition("?")[0].rpartition("/")[2], flags=re.ASCII)
    info = tarfile.TarInfo(f"{number:07d}-{ending[-80:]}")
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


def _verified(file: StoredFile) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for chunk in file.chunks():
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != file.sha256:
        raise LonghaulError(f"{file.path} has been altered. Delete it, and run the same command.")
