"""A path's members, named as a job would know them. Nothing is read for a checksum."""

import os
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.fetch.decompress import decompress, is_packed
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.hdf5_tree import targets
from longhaul.formats.links import candidates, may_link
from longhaul.formats.members import Member, member_name, members_of, single_member
from longhaul.formats.npy import read_header
from longhaul.formats.spans import Span
from longhaul.prepare.step import describe
from longhaul.store.listings import Listing, is_stray, names_in

# An archive is unpacked into a temporary folder, up to these sizes.
MOST_PACKED_BYTES = 2**30
MOST_UNPACKED_BYTES = 2**32


@contextmanager
def members_at(path: Path) -> Iterator[Mapping[str, Member]]:
    if path.is_dir():
        yield members_of(Listing(path, dict.fromkeys(names_in(path), ("", None))))
    elif not is_packed(path):
        yield single_member(path, "", _linked(os.path.abspath(path), {}))
    else:
        with tempfile.TemporaryDirectory(prefix="longhaul-") as name:
            files, work = Path(name, "files"), Path(name, "work")
            work.mkdir()
            found = decompress(path, files, work, label=str(path), max_bytes=MOST_UNPACKED_BYTES)
            names = [each for each in found if not is_stray(each)]
            yield members_of(Listing(files, dict.fromkeys(names, ("", None))))


def is_single(members: Mapping[str, Member]) -> bool:
    return list(members) == [SINGLE_MEMBER]


def _linked(name: str, found: dict[str, str]) -> dict[str, str]:
    for target in (may_link(Span(Path(name))) and targets(Span(Path(name)))) or ():
        paths = (path for path in candidates(name, target) if os.path.isfile(path))
        path = next((path for path in paths if may_link(Span(Path(path)))), None)
        if path and path not in found:
            found[path] = ""
            _linked(path, found)
    return found


def is_too_large(path: Path) -> bool:
    if path.is_dir() or not is_packed(path):
        return False
    if path.stat().st_size > MOST_PACKED_BYTES:
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(each.file_size for each in archive.infolist()) > MOST_UNPACKED_BYTES
    except (zipfile.BadZipFile, NotImplementedError):
        return False


def skimmed(path: Path) -> Iterator[tuple[str, str]]:
    """The name of each member of a large archive, and the shape of a NumPy array or else a size."""
    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                for each in (each for each in tar if each.isfile()):
                    stream = tar.extractfile(each)
                    yield _skimmed(each.name, stream.read(4096) if stream else b"", each.size)
            return
        with zipfile.ZipFile(path) as archive:
            for info in (each for each in archive.infolist() if not each.is_dir()):
                with archive.open(info) as member:
                    yield _skimmed(info.filename, member.read(4096), info.file_size)
    except (tarfile.TarError, zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise LonghaulError(
            f"{path} is too large to unpack for a look, and cannot be listed as it is ({error}). "
            "Unpack it, and inspect that."
        ) from None


def _skimmed(name: str, head: bytes, size: int) -> tuple[str, str]:
    header = read_header(head)
    return member_name(name), f"{describe(header[0])} {header[2]}" if header else f"{size:,} bytes"
