"""How far an unpacking has come, as plain values."""

from dataclasses import dataclass, field


@dataclass
class Contents:
    """What has been found so far, by path. Entries are only added, so a length marks a moment."""

    files: dict[str, tuple[int, str]] = field(default_factory=dict)  # size and sha256
    folders: dict[str, None] = field(default_factory=lambda: {"": None})
    compression_layers: dict[str, int] = field(default_factory=dict)
    nested_archives: dict[str, None] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # of the outermost archive, made at its end


@dataclass(frozen=True)
class Place:
    """Where reading can start anew: between two members of the outermost archive, or in a file."""

    offset: int = 0  # in what is left of the source once its compressions are undone
    members: int = 0  # of the outermost archive, before this place
    is_spooled: bool = False  # whether a compressed zip has been written out whole
    # The last place before `offset` where a decoder can start: in the source, and once decoded.
    restart: tuple[int, int] = (0, 0)
    spent: tuple[int, int] = (0, 0)  # of the budget: members and bytes


@dataclass
class State:
    place: Place = field(default_factory=Place)
    contents: Contents = field(default_factory=Contents)  # as they were at that place
    # The sizes of the files that were begun after it, by their paths in the attempt's folder.
    # They are decoded again, but only what they lack is written.
    begun: dict[str, int] = field(default_factory=dict)
    # Once all is read: the files that lose a suffix, as their old and new paths.
    renames: list[tuple[str, str]] | None = None

    @property
    def bytes(self) -> int:
        return sum(size for size, _ in self.contents.files.values()) + sum(self.begun.values())
