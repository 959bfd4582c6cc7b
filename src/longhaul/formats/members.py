"""Finding the array that the config names among a dataset's files."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from longhaul.errors import LonghaulError
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.npy import NpyArray, open_npy
from longhaul.schema import Name, Settings

MEMBERS_LISTED = 10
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


@dataclass(frozen=True)
class Member:
    path: Path
    sha256: str


def members_in(folder: Path, outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Member]:
    """The members in a task's folder, from its receipt's outputs."""
    return {
        member_name(path.removeprefix(f"{MEMBERS_FOLDER}/")): Member(folder / path, out["sha256"])
        for path, out in sorted(outputs.items())
    }


@dataclass(frozen=True)
class Files:
    """A dataset's files after decompression."""

    dataset: str
    members: Mapping[str, Mapping[str, Member]]  # file id → member name → member

    def find(self, ref: ArrayRef) -> Member:
        members = self.members[ref.file]
        if ref.member is not None and ref.member in members:
            return members[ref.member]
        if ref.member is None and len(members) == 1:
            return next(iter(members.values()))
        where = f"datasets.{self.dataset}.files.{ref.file}"
        names = sorted(members)
        listing = ", ".join(names[:MEMBERS_LISTED]) + ", …" * (len(names) > MEMBERS_LISTED)
        if ref.member is None:
            raise LonghaulError(f"{where} holds {listing}. Say which, with `member`.")
        if names == [SINGLE_MEMBER]:
            raise LonghaulError(
                f"{where} has no member {ref.member}: it is a single file. Leave `member` out."
            )
        close = difflib.get_close_matches(ref.member, names, n=1)
        cure = f"Did you mean {close[0]}?" if close else "Name one of those."
        raise LonghaulError(f"{where} has no member {ref.member}. It holds {listing}. {cure}")

    def open(self, ref: ArrayRef) -> NpyArray:
        return open_npy(self.find(ref).path, self.describe(ref))

    def describe(self, ref: ArrayRef) -> str:
        member = f" (member {ref.member})" if ref.member else ""
        return f"datasets.{self.dataset}.files.{ref.file}{member}"
