"""Finding the arrays that the config names among a dataset's files."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.packs import INDEX_PATTERN, read_pack
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.arrays import Array, listing
from longhaul.formats.opening import open_array
from longhaul.formats.spans import Span
from longhaul.schema import Name, Settings
from longhaul.store.listings import Listing, is_stray

# A task's input with this role, followed by a file's id, is that file after decompression.
FILE_ROLE = "files."
# In that task's folder, the members lie here.
MEMBERS_FOLDER = "files"


def member_name(path: str) -> str:
    """A member as users know it from `numpy.load`: without its ending."""
    return path.removeprefix("./").removesuffix(".npy")


class ArrayRef(Settings):
    """An array in one of a dataset's files. A file that holds only one needs no `member`."""

    file: Name
    member: Annotated[str, AfterValidator(member_name)] | None = None
    array: str | None = None  # within a member that can hold several


@dataclass(frozen=True, slots=True)
class Member:
    path: Path
    sha256: str
    # Of a list's file, within its pack.
    offset: int = 0
    size: int | None = None
    absence: str | None = None  # why a list's file could not be fetched

    def span(self, where: str) -> Span:
        if self.absence:
            raise LonghaulError(f"{where} could not be fetched: {self.absence}")
        return Span(self.path, self.offset, self.size)

    def open(self, array: str | None, where: str, *, planning: bool = False) -> Array:
        return open_array(self.span(where), array, where, planning=planning)


def members_in(folder: Path, outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Member]:
    """The members in a task's folder, from its receipt's outputs.

    They are in the order of their list, or else of their names, with 2 before 10.
    """
    if indexes := sorted(name for name in outputs if fnmatchcase(name, INDEX_PATTERN)):
        return {name: member for index in indexes for name, member in _packed(folder / index)}
    return {
        member_name(path.removeprefix(f"{MEMBERS_FOLDER}/")): Member(
            folder / path, outputs[path]["sha256"]
        )
        for path in sorted(outputs, key=_natural_order)
    }


def members_of(listing: Listing) -> dict[str, Member]:
    """The files in a user's folder, in the order of their names."""
    return {
        member_name(name): Member(listing.folder / name, listing.files[name][0])
        for name in sorted(listing.files, key=_natural_order)
    }


def _packed(index: Path) -> Iterator[tuple[str, Member]]:
    pack = read_pack(index)
    if pack is None:
        raise LonghaulError(f"{index} is damaged. Delete it, and run the same command again.")
    for name, file in pack.files.items():
        if isinstance(file, str):
            yield name, Member(pack.path, "", absence=file)
        else:
            yield name, Member(pack.path, file.sha256, file.offset, file.size)


def _natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


@dataclass(frozen=True)
class Files:
    """A dataset's files after decompression."""

    dataset: str
    members: Mapping[str, Mapping[str, Member]]  # file id → member name → member
    planning: bool = False
    folders: frozenset[str] = frozenset()  # the ids of those that are users' folders

    def find(self, ref: ArrayRef) -> Member:
        members = self.members[ref.file]
        if ref.member and (found := members.get(ref.member) or members.get(f"{ref.member}.npy")):
            return found
        if ref.member is None and len(members) == 1:
            return next(iter(members.values()))
        where, names = self.where(ref.file), sorted(members)
        if ref.member is None:
            raise LonghaulError(
                f"{where} holds {listing(names)}. Say which, with `member`, or make each a "
                "sample, with `members`."
            )
        if names == [SINGLE_MEMBER]:
            raise LonghaulError(
                f"{where} has no member {ref.member}: it is a single file. Leave `member` out; "
                "within HDF5, use `array`."
            )
        close = difflib.get_close_matches(ref.member, names, n=1)
        cure = f"Did you mean {close[0]}?" if close else "Name one of those."
        raise LonghaulError(
            f"{where} has no member {ref.member}. It holds {listing(names)}. {cure}"
        )

    def matching(self, file: str, pattern: str) -> list[tuple[str, Member]]:
        """The members whose names fit a shell's pattern, with or without `.npy`, in order."""
        fits, members = re.compile(translate(pattern.removeprefix("./"))).match, self.members[file]
        found = [(n, member) for n, member in members.items() if fits(n) or fits(f"{n}.npy")]
        found = [(name, member) for name, member in found if not is_stray(name)]
        if not found:
            raise LonghaulError(
                f"{self.where(file)} has no member like {pattern}. It holds "
                f"{listing(list(members))}. Correct `members`."
            )
        return found

    def open(self, ref: ArrayRef) -> Array:
        return self.find(ref).open(ref.array, self.describe(ref), planning=self.planning)

    def describe(self, ref: ArrayRef) -> str:
        return self.where(ref.file, ref.member)

    def where(self, file: str, member: str | None = None) -> str:
        return f"datasets.{self.dataset}.files.{file}" + (f" (member {member})" if member else "")
