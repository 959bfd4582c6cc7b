"""A scan's files, named and opened as a dataset's are, but while they are still being written."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from longhaul.errors import LonghaulError
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.links import candidates
from longhaul.formats.members import Files, Member
from longhaul.formats.signatures import format_of, hdf5_writer
from longhaul.formats.spans import Span


class NotWrittenError(LonghaulError):
    """Something that the scan needs is not there yet. It may be on its way to `path`."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class ScanChanged(Exception):
    """What has been read was replaced since, so the scan must be read from its start."""


@dataclass(frozen=True)
class GrowingMember(Member):
    """A local file that may be absent or incomplete. Its links are looked up when they are used."""

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, "", name=os.path.abspath(path))

    def span(self, where: str) -> Span:
        if not (self.path.is_file() and self.path.stat().st_size):
            raise NotWrittenError(f"{self.path} is not there, or is empty.", self.path)
        return Span(self.path, links=self, may_grow=True)

    def linked(self, target: str, where: str) -> Span:
        paths = [Path(each) for each in candidates(self.name, target)]
        # A missing file is expected beside this one.
        span = GrowingMember.at(next(filter(Path.is_file, paths), paths[-1])).span(where)
        is_closed(span)
        return span


@dataclass(frozen=True)
class ScanFiles(Files):
    """Errors name these files by their paths, since no config lists them."""

    paths: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Mapping[str, Path]) -> Self:
        members = {file: {SINGLE_MEMBER: GrowingMember.at(path)} for file, path in paths.items()}
        return cls("", members, paths=paths)

    def holding(self, file: str, members: Mapping[str, Member]) -> Self:
        return replace(self, members={**self.members, file: members})

    def where(self, file: str, member: str | None = None) -> str:
        return str(self.paths[file] / (member or ""))


def is_closed(span: Span) -> bool:
    """Whether an HDF5 file has no writer. Raises if it cannot be read beside the one it has."""
    writer = hdf5_writer(span)
    if writer == "exclusive":
        raise NotWrittenError(f"{span.path} is open for writing, and not in SWMR mode.", span.path)
    return writer is None


def require_closed(span: Span) -> None:
    if format_of(span) == "HDF5" and not is_closed(span):
        raise NotWrittenError(f"{span.path} is open for writing.", span.path)
