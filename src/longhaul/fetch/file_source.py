"""Reads a file:// URL as if it were a download."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.fetch.addresses import file_path
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.mirrors import MirrorError, TransientError
from longhaul.fetch.resuming import Body, Resume, Version


def open_file(url: str, resume: Resume | None) -> Body:
    path = file_path(url)
    version = _version(path)
    start = resume.start_in(version) if resume else 0
    return Body(start, version, _chunks(path, start, version))


def _version(path: Path) -> Version:
    with _as_mirror_error():
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise MirrorError("this is not a regular file. Give the address of one file.")
    return Version(status.st_size, etag=f"{status.st_ino}-{status.st_mtime_ns}")


def _chunks(path: Path, start: int, version: Version) -> Iterator[bytes]:
    with _as_mirror_error(), path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(CHUNK_BYTES):
            # Check before yielding, so that the partial file never mixes two versions.
            if _version(path) != version:
                raise TransientError("the file changed as it was copied. Wait for its writer.")
            yield chunk


@contextmanager
def _as_mirror_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MirrorError(f"{error.strerror}. Check the path and its permissions.") from None
