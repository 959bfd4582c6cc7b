"""Lists a path's members under the names that a job would use, without computing checksums."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from longhaul.errors import LonghaulError
from longhaul.fetch import archives
from longhaul.fetch.compression import DECODERS, Stream, decoded, read_range
from longhaul.fetch.decompress import decompress, is_packed
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.hdf5_tree import targets
from longhaul.formats.links import candidates, may_link
from longhaul.formats.members import Member, member_name, members_of, single_member
from longhaul.formats.npy import HEADER_BYTES, read_header
from longhaul.formats.spans import Span
from longhaul.prepare.step import describe
from longhaul.store.listings import Listing, is_junk_file, names_in

# An archive is unpacked into a temporary folder, up to these sizes.
MAX_PACKED_BYTES = 2**30
MAX_UNPACKED_BYTES = 2**32


@contextmanager
def members_at(path: Path) -> Iterator[Mapping[str, Member]]:
    if path.is_dir():
        yield members_of(Listing(path, dict.fromkeys(names_in(path), ("", None))))
    elif not is_packed(path):
        yield single_member(path, "", _linked(os.path.abspath(path)))
    else:
        with tempfile.TemporaryDirectory(prefix="longhaul-") as name:
            files, work = Path(name, "files"), Path(name, "work")
            work.mkdir()
            found = decompress(path, files, work, label=str(path), max_bytes=MAX_UNPACKED_BYTES)
            names = [each for each in found if not is_junk_file(each)]
            yield members_of(Listing(files, dict.fromkeys(names, ("", None))))


def is_single(members: Mapping[str, Member]) -> bool:
    return list(members) == [SINGLE_MEMBER]


def _linked(first: str) -> dict[str, str]:
    found, waiting = dict[str, str](), [first] * may_link(Span(Path(first)))
    while waiting:
        name = waiting.pop()
        for target in targets(Span(Path(name))) or ():
            paths = (path for path in candidates(name, target) if os.path.isfile(path))
            path = next((path for path in paths if may_link(Span(Path(path)))), None)
            if path and path not in found:
                found[path] = ""
                waiting.append(path)
    return found


def is_too_large(path: Path) -> bool:
    if path.is_dir() or not is_packed(path):
        return False
    if path.stat().st_size > MAX_PACKED_BYTES:
        return True
    with path.open("rb") as file:
        if archives.recognise(_stream(file, path)) != "zip":
            return False
        return sum(each.size for each in _zip_members(file, path)) > MAX_UNPACKED_BYTES


def list_large_archive(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each member of a large archive by name, with its NumPy shape or else its size."""
    with path.open("rb") as file:
        for each in (each for each in _members(file, path) if each.kind == "file"):
            header = read_header(Stream(each.chunks, each.name).peek(HEADER_BYTES))
            summary = f"{describe(header[0])} {header[2]}" if header else f"{each.size:,} bytes"
            yield member_name(each.name), summary


def _members(file: BinaryIO, path: Path) -> Iterator[archives.Member]:
    kind = archives.recognise(stream := _stream(file, path))
    if kind == "zip":
        yield from _zip_members(file, path)
        return
    if kind in DECODERS:
        kind = archives.recognise(stream := Stream(decoded(stream, kind), str(path)))
    if kind != "tar":
        raise LonghaulError(
            f"{path} is too large to unpack here, and is not a zip or tar that could be listed. "
            "Unpack it, and inspect the result."
        )
    for member in archives.tar_members(stream, lambda: None):
        yield member
        # A tar is sequential, so reaching the next member means reading through this one.
        if stream.position + member.size > MAX_UNPACKED_BYTES:
            return


def _zip_members(file: BinaryIO, path: Path) -> Iterator[archives.Member]:
    return archives.zip_members(file, str(path), lambda *_: None, 0, lambda: None)


def _stream(file: BinaryIO, path: Path) -> Stream:
    return Stream(read_range(file, 0, path.stat().st_size), str(path))
