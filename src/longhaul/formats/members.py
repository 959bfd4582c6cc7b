"""Finding the arrays that the config names among a dataset's files."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.packs import INDEX_PATTERN, read_pack
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.arrays import Array, listing, natural_order
from longhaul.formats.links import candidates, may_link
from longhaul.formats.opening import open_array
from longhaul.formats.spans import Span
from longhaul.schema import Name, Settings, checksum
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


@dataclass(frozen=True)
class Member:
    path: Path
    sha256: str
    # Of a list's file, within its pack.
    offset: int = 0
    size: int | None = None
    absence: str | None = None  # why a list's file could not be fetched
    # Its links can lead only to the files that it came with, which it knows by their names.
    name: str = field(default="", compare=False)
    among: Mapping[str, "Member"] = field(default_factory=dict, compare=False, repr=False)

    def span(self, where: str) -> Span:
        if self.absence:
            raise LonghaulError(f"{where} could not be fetched: {self.absence}")
        return Span(self.path, self.offset, self.size, self)

    def open(self, array: str | None, where: str, *, planning: bool = False) -> Array:
        return open_array(self.span(where), array, where, planning=planning)

    def linked(self, target: str, where: str) -> Span:
        found = self._target(target)
        if found and found.path.is_file():
            return found.span(f"{where} lies in {target}, which")
        if found or os.path.isabs(self.name):
            raise LonghaulError(
                f"{where} lies in {target}, which is missing, or is not HDF5. Put that file at "
                f"{found.path if found else candidates(self.name, target)[0]}."
            )
        raise LonghaulError(
            f"{where} lies in {target}, which is not among the files that it came with. Put both "
            "in one folder, archive or list; or name this file by its own `path`."
        )

    @cached_property
    def digest(self) -> str:
        """Of its bytes, and those of every file that it links to."""
        links, seen, waiting = set(), {self.name}, [self] * (len(self.among) > 1)
        while waiting:
            member = waiting.pop()
            for target in member._targets():
                if found := member._target(target):
                    links.add((member.sha256, target, found.sha256))
                    waiting += [found] * (found.name not in seen)
                    seen.add(found.name)
        return checksum([self.sha256, sorted(links)]) if links else self.sha256

    def _targets(self) -> list[str]:
        if self.absence or not may_link(span := self.span("")):
            return []
        from longhaul.formats.hdf5_tree import targets

        return targets(span) or []

    def _target(self, target: str) -> "Member | None":
        return next(filter(None, map(self.among.get, candidates(self.name, target))), None)


def members_in(folder: Path, outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Member]:
    """The members in a task's folder, from its receipt's outputs.

    They are in the order of their list, or else of their names, with 2 before 10.
    """
    found: dict[str, Member] = {}
    if indexes := sorted(name for name in outputs if fnmatchcase(name, INDEX_PATTERN)):
        for index in indexes:
            found |= _packed(folder / index, found)
        return found
    for path in sorted(outputs, key=natural_order):
        name = member_name(path.removeprefix(f"{MEMBERS_FOLDER}/"))
        found[name] = Member(folder / path, outputs[path]["sha256"], name=name, among=found)
    return found


def members_of(listing: Listing) -> dict[str, Member]:
    """The files in a user's folder, in the order of their names."""
    found: dict[str, Member] = {}
    for path in sorted(listing.files, key=natural_order):
        name, sha256 = member_name(path), listing.files[path][0]
        found[name] = Member(listing.folder / path, sha256, name=name, among=found)
    return found


def single_member(path: Path, sha256: str, linked: Mapping[str, str]) -> dict[str, Member]:
    """A local file. `linked` has the sha256 of each file that it leads to, by absolute path."""
    name, found = os.path.abspath(path), dict[str, Member]()
    for each, digest in {**linked, name: sha256}.items():
        found[each] = Member(Path(each), digest, name=each, among=found)
    return {SINGLE_MEMBER: found[name]}


def _packed(index: Path, among: Mapping[str, Member]) -> Iterator[tuple[str, Member]]:
    pack = read_pack(index)
    if pack is None:
        raise LonghaulError(f"{index} is damaged. Delete it, and run the same command again.")
    for name, file in pack.files.items():
        if isinstance(file, str):
            yield name, Member(pack.path, "", absence=file, name=name)
        else:
            yield name, Member(pack.path, file.sha256, file.offset, file.size, None, name, among)


@dataclass(frozen=True)
class Files:
    """A dataset's files after decompression."""

    dataset: str
    members: Mapping[str, Mapping[str, Member]]  # file id → member name → member
    planning: bool = False
    folders: frozenset[str] = frozenset()  # the ids of those that are users' folders
    # Step → the setting that lists it, where that is not the dataset's `prepare`. For errors.
    listed_in: Mapping[str, str] = field(default_factory=dict)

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
                "within HDF5 or MATLAB, use `array`."
            )
        close = difflib.get_close_matches(ref.member, names, n=1)
        cure = f"Did you mean {close[0]}?" if close else "Name one of those."
        raise LonghaulError(
            f"{where} has no member {ref.member}. It holds {listing(names)}. {cure}"
        )

    def matching(self, file: str, pattern: str) -> list[tuple[str, Member]]:
        """The members whose names fit a shell's pattern, with or without `.npy`, in order."""
        # One camera saves .TIF where another saves .tif.
        pattern_in_any_case = re.sub(
            r"(?<=\.)[A-Za-z0-9]+$",
            lambda ending: "".join(f"[{letter.lower()}{letter.upper()}]" for letter in ending[0]),
            pattern.removeprefix("./"),
        )
        fits, members = re.compile(translate(pattern_in_any_case)).match, self.members[file]
        found = [
            (name, member)
            for name, member in members.items()
            if fits(name) or (fits(f"{name}.npy") and member.path.suffix == ".npy")
        ]
        # What a list names is wanted, even from a folder such as /.data/.
        found = [(n, m) for n, m in found if m.size is not None or m.absence or not is_stray(n)]
        if not found:
            raise LonghaulError(
                f"{self.where(file)} has no member like {pattern}. It holds "
                f"{listing(list(members))}. Correct `members`."
            )
        return found

    def open(self, ref: ArrayRef) -> Array:
        array = self.find(ref).open(ref.array, self.describe(ref), planning=self.planning)
        return array.without_channels()

    def describe(self, ref: ArrayRef) -> str:
        return self.where(ref.file, ref.member)

    def where(self, file: str, member: str | None = None) -> str:
        return f"datasets.{self.dataset}.files.{file}" + (f" (member {member})" if member else "")
