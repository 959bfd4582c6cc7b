"""Groups a source's members into numbered series, so that each takes one line."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from longhaul.errors import LonghaulError
from longhaul.formats.contents import Contents, Entry, contents_of
from longhaul.formats.members import Member

# This many members whose names differ only in their numbers are shown as one series.
MIN_SERIES_LENGTH = 3
# With more groups than this, all the files of one folder and extension become one series.
MAX_GROUPS_PER_FOLDER = 30
# Limits how many files are opened in a folder with many kinds of file.
MAX_ITEMS = 200


@dataclass(frozen=True)
class Item:
    """One member, or a series of members of which only the first has been opened."""

    names: list[str]
    pattern: str | None  # for `members`, if it is a series
    contents: Contents

    @property
    def arrays(self) -> list[Entry]:
        return [entry for entry in self.contents.entries if entry.shape is not None]


def items_in(members: Mapping[str, Member]) -> list[Item]:
    folders: dict[tuple[str, str], list[str]] = {}
    for name in members:
        # An archive's .npz files have become folders of their arrays.
        path, _, array = name.partition(".npz/")
        folder, _, file = path.rpartition("/")
        extension = f".npz/{array}" if array else "".join(re.findall(r"\.[A-Za-z]\w*$", file))
        folders.setdefault((_escaped(folder) + "/" * bool(folder), extension.lower()), []).append(
            name
        )
    groups: list[tuple[str | None, list[str]]] = []
    for (folder, extension), names in folders.items():
        series: dict[str, list[str]] = {}
        for name in names:
            stem = name[: len(name) - len(extension)].rpartition("/")[2]
            series.setdefault(re.sub("[0-9]+", "*", _escaped(stem)), []).append(name)
        if len(series) > MAX_GROUPS_PER_FOLDER:
            series = {"*": names}
        for stem, each in series.items():
            is_series = len(each) >= MIN_SERIES_LENGTH
            groups += (
                [(folder + stem + extension, each)] if is_series else [(None, [n]) for n in each]
            )
    return [
        Item(names, pattern, _contents(members[names[0]], names[0]))
        for pattern, names in groups[:MAX_ITEMS]
    ]


def _escaped(name: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", name)


def _contents(member: Member, name: str) -> Contents:
    try:
        return contents_of(member, name)
    except (LonghaulError, OSError) as error:
        return Contents("", [Entry(None, note=str(error).removeprefix(f"{name} "))])
