"""Reads a list of URLs from a text file or a CSV table."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import (
    MAX_ADDRESS_CHARS,
    fingerprint,
    host_of,
    origin,
    public_address,
    text_problem,
)
from longhaul.fetch.placeholders import HEAD_BYTES, reject_placeholder
from longhaul.tables import decoded, find_table, is_text, normalise_name

MAX_LIST_BYTES, MAX_LINES = 256 << 20, 5_000_000

# A fast path for simple URLs, which most lines are. It keeps dry runs quick.
_PLAIN = re.compile(r"https?://([a-z0-9.-]+)(?::[0-9]{1,4})?/[\w./%~+=-]*", re.ASCII)
_COLUMNS = ("url", "urls", "uri", "address", "addresses", "link", "links", "href")
_EMPTY_ROW = re.compile(r"""[\s,;|"']*""")
_COMMENT = re.compile(r"(^|\s)#.*")
_NUMBERED = re.compile(
    r"((?!file:)[a-z][a-z0-9]*://[^/?#]+/[^?#]*?)\{([0-9]{1,9})\.\.([0-9]{1,9})\}(.*)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(["'])(.*)\1""")


class ListEntry(NamedTuple):
    name: str  # the URL with its secrets removed
    url: str
    host: str


def read_list(path: Path, limit: int | None, where: str) -> tuple[list[ListEntry], int]:
    """Return the first `limit` distinct URLs, and the number of duplicates among them."""
    found: dict[str, ListEntry] = {}
    repeats = 0
    for entry in _addresses(_text(path, where), where):
        repeats += found.setdefault(entry.name, entry) is not entry
        if len(found) == limit:
            break
    if not found:
        raise LonghaulError(f"{where} lists no address. Put one on each line.")
    return list(found.values()), repeats


def has_range(url: str) -> bool:
    """Return whether the URL's path has a range, as in frame_{000..200}.tif."""
    return bool(_NUMBERED.fullmatch(url))


def expand_range(url: str, where: str) -> list[ListEntry]:
    """Expand a URL's range. Numbers are zero-padded to the width of the first."""
    found = _NUMBERED.fullmatch(url)
    assert found
    before, first, last, after = found.groups()
    numbers = range(int(first), int(last) + 1)
    if not 0 < len(numbers) <= MAX_LINES or has_range(before + after):
        raise LonghaulError(
            f"{where} needs one range, of 1 to {MAX_LINES:,} rising numbers. Correct it."
        )
    return [_parse_url(f"{before}{number:0{len(first)}}{after}", where) for number in numbers]


def _text(path: Path, where: str) -> str:
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
        reject_placeholder(head, where)
        if not is_text(head):
            raise LonghaulError(
                f"{where} is not text. Save the list uncompressed, as UTF-8; or, if this is the "
                "data itself, remove `list`."
            )
        if os.fstat(stream.fileno()).st_size <= MAX_LIST_BYTES:
            # Non-UTF-8 bytes are harmless in a comment, and are rejected later in a URL.
            text = decoded(head + stream.read(), fallback="utf-8")
            if text.count("\n") <= MAX_LINES:
                return text
    raise LonghaulError(
        f"{where} has more than {MAX_LIST_BYTES >> 20} MiB or {MAX_LINES:,} lines. Split the "
        "list, and give each part an id of its own."
    )


def _addresses(text: str, where: str) -> Iterator[ListEntry]:
    for number, line in _lines(text, where):
        if len(line) <= MAX_ADDRESS_CHARS and (plain := _PLAIN.fullmatch(line)):
            yield ListEntry(line, line, plain[1])
        elif not _EMPTY_ROW.fullmatch(url := _COMMENT.sub("", line).strip()):
            quoted = _QUOTED.fullmatch(url)
            yield _parse_url(quoted[2].strip() if quoted else url, f"{where}, line {number},")


def _lines(text: str, where: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, text) for each line, or for each cell in a table's URL column."""
    above = re.split(r"(?im)^(?:[^#\n]*https?|\w+)://", text, maxsplit=1)[0]
    table = find_table(text, where, lambda cells: any(normalise_name(c) in _COLUMNS for c in cells))
    lines = text.split("\n")
    header = table.header.number if table else 0
    if not table or header > above.count("\n") or lines[header - 1].startswith("#"):
        yield from enumerate(lines, 1)
    elif len(table.names) == 1:
        below = list(enumerate(lines, 1))[header:]
        yield from ((n, line) for n, line in below if normalise_name(line) not in _COLUMNS)
    else:
        columns = [name for name in table.names if name in _COLUMNS]
        if len(columns) > 1:
            raise LonghaulError(f"{where} has the columns {' and '.join(columns)}. Keep one.")
        for number, row in table.records(columns, "Put quotes around the address"):
            if not row[columns[0]]:
                raise LonghaulError(
                    f"{table.at(number)} has no address. Add it, or remove the line."
                )
            yield number, row[columns[0]]


def _parse_url(url: str, where: str) -> ListEntry:
    host, name = host_of(url), public_address(url)
    if "\ufffd" in url:
        raise LonghaulError(f"{where} is not UTF-8. Save the list as UTF-8.")
    if host is None:
        # file:// is rejected too, or someone else's list could read local files.
        raise LonghaulError(
            f"{where} is not an http(s) address: {name[:80]!r}. Give each in full, as https://… or "
            "s3://…. Start any other line with #, or put it above a header with the column url."
        )
    if re.search(r"[\s\x00-\x1f]|[,;]$|[,;](?:https?|s3|gs|ftp)://", url):
        raise LonghaulError(
            f"{where} has more than an address. Put one on each line, with nothing beside it, and "
            "write a space in it as %20."
        )
    if problem := text_problem(url):
        raise LonghaulError(f"{where} {problem}")
    if not origin(url) and url != name:
        # In an fsspec URL, the parts before @ and after # can select the file, so hash them in.
        name += f"?{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    elif "?" in url.partition("#")[0]:
        name += f"?{fingerprint(url)[:16]}"
    return ListEntry(name, url, host)
