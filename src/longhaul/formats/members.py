"""Finds the arrays that the config names among a dataset's files."""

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
from longhaul.store.listings import Listing, is_junk_file

# A task input whose role is this prefix plus a file's id is that file, decompressed.
FILE_ROLE = "files."
# The subfolder of that task's folder that holds the members.
MEMBERS_FOLDER = "files"


def member_name(path: str) -> str:
    """Return a member's name as `numpy.load` shows it: without .npy."""
    return path.removeprefix("./").removesuffix(".npy")


class ArrayRef(Settings):
    """An array in one of a dataset's files. `member` is optional if the file has only one."""

    file: Name
    member: Annotated[str, AfterValidator(member_name)] | None = None
    array: str | None = None  # for a member that can hold several arrays


@dataclass(frozen=True)
class Member:
    """One file of a source: an archive's member, a file in a folder or a list, or a local file."""

    path: Path
    sha256: str
    # For a file from a list: its location in its pack.
    offset: int = 0
    size: int | None = None
    absence: str | None = None  # why a file from a list could not be downloaded
    # HDF5 links can only lead to files from the same source, which `among` holds by name.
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
        """A checksum of this file and of every file that it links to, recursively."""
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
    """Return the members in a task's folder, given its receipt's outputs.

    They are in their list's order, or else in natural order by name, with 2 before 10.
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
    """Return the files in a user's folder, in natural order by name."""
    found: dict[str, Member] = {}
    for path in sorted(listing.files, key=natural_order):
        name, sha256 = member_name(path), listing.files[path][0]
        found[name] = Member(listing.folder / path, sha256, name=name, among=found)
    return found


def single_member(path: Path, sha256: str, linked: Mapping[str, str]) -> dict[str, Member]:
    """Return a local file as a member. `linked` maps its linked files' absolute paths to sha256."""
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
    folders: frozenset[str] = frozenset()  # the ids of the files that are users' folders
    # For error messages: step → the setting that lists it, if not the dataset's `prepare`.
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
        hint = f"Did you mean {close[0]}?" if close else "Name one of those."
        raise LonghaulError(
            f"{where} has no member {ref.member}. It holds {listing(names)}. {hint}"
        )

    def matching(self, file: str, pattern: str) -> list[tuple[str, Member]]:
        """Return the members that match a glob pattern, with or without `.npy`, in order."""
        # Ignore the extension's case: one camera saves .TIF and another .tif.
        pattern_in_any_case = re.sub(
            r"(?<=\.)[A-Za-z0-9]+$",
            lambda ending: "".join(f"[{letter.lower()}{letter.upper()}]" for letter in ending[0]),
            pattern.removeprefix("./"),
        )
        matches, members = re.compile(translate(pattern_in_any_case)).match, self.members[file]
        found = [
            (name, member)
            for name, member in members.items()
            if matches(name) or (matches(f"{name}.npy") and member.path.suffix == ".npy")
        ]
        # Skip junk files, unless a list names them, even from a folder such as /.data/.
        found = [(n, m) for n, m in found if m.size is not None or m.absence or not is_junk_file(n)]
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
