"""The saved state of an extraction. The fields' names are part of the stored format."""

from dataclasses import dataclass, field


@dataclass
class Contents:
    """What has been extracted, by path. Append-only, so the dicts' lengths identify a snapshot."""

    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # size and sha256
    folders: dict[str, None] = field(default_factory=lambda: {"": None})
    compression_layers: dict[str, int] = field(default_factory=dict)
    nested_archives: dict[str, None] = field(default_factory=dict)
    # of the outermost archive; created at its end
    links: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ResumePoint:
    """Where reading can resume: between two members of the outermost archive, or inside a file."""

    offset: int = 0  # in the decompressed source
    members: int = 0  # the outermost archive's finished members
    is_spooled: bool = False  # whether a compressed zip has been fully written to disk
    # The last point before `offset` at which a decoder can start: (source offset, decoded offset).
    restart: tuple[int, int] = (0, 0)
    spent: tuple[int, int] = (0, 0)  # the budget used: (members, bytes)


@dataclass
class State:
    place: ResumePoint = field(default_factory=ResumePoint)
    contents: Contents = field(default_factory=Contents)  # as of `place`
    # The sizes of files started after `place`, by path in the attempt's folder. On resuming they
    # are decoded again, but only their missing bytes are written.
    begun: dict[str, int] = field(default_factory=dict)
    # Set once everything is read: (old, new) paths of the files that lose a compression suffix.
    renames: list[tuple[str, str]] | None = None

    @property
    def bytes(self) -> int:
        return sum(size for size, _ in self.contents.files.values()) + sum(self.begun.values())
