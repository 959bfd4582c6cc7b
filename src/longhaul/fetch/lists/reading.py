"""Reading a list of addresses, as people save one."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import (
    LONGEST_ADDRESS,
    fingerprint,
    host_of,
    origin,
    public_address,
    text_fault,
)
from longhaul.fetch.stand_ins import HEAD_BYTES, refuse_stand_in
from longhaul.tables import decoded, find_table, is_text, plain_name

LARGEST_LIST_BYTES, MOST_LINES = 256 << 20, 5_000_000

# Most lines need no closer look, which matters to a dry run.
_PLAIN = re.compile(r"https?://([a-z0-9.-]+)(?::[0-9]{1,4})?/[\w./%~+=-]*", re.ASCII)
_COLUMNS = ("url", "urls", "uri", "address", "addresses", "link", "links", "href")
_EMPTY_ROW = re.compile(r"""[\s,;|"']*""")
_COMMENT = re.compile(r"(^|\s)#.*")
_NUMBERED = re.compile(
    r"((?!file:)[a-z][a-z0-9]*://[^/?#]+/[^?#]*?)\{([0-9]{1,9})\.\.([0-9]{1,9})\}(.*)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(["'])(.*)\1""")


class Listed(NamedTuple):
    name: str  # the address, with no secret in it
    url: str
    host: str


def read_list(path: Path, limit: int | None, where: str) -> tuple[list[Listed], int]:
    """The first `limit` different addresses, and how many repeats lay among them."""
    found: dict[str, Listed] = {}
    repeats = 0
    for listed in _addresses(_text(path, where), where):
        repeats += found.setdefault(listed.name, listed) is not listed
        if len(found) == limit:
            break
    if not found:
        raise LonghaulError(f"{where} lists no address. Put one on each line.")
    return list(found.values()), repeats


def is_numbered(url: str) -> bool:
    """Whether its path has a range, as in frame_{000..200}.tif."""
    return bool(_NUMBERED.fullmatch(url))


def numbered(url: str, where: str) -> list[Listed]:
    """An address for each number of its range, written with at least the digits of the first."""
    found = _NUMBERED.fullmatch(url)
    assert found
    before, first, last, after = found.groups()
    numbers = range(int(first), int(last) + 1)
    if not 0 < len(numbers) <= MOST_LINES or is_numbered(before + after):
        raise LonghaulError(
            f"{where} needs one range, of 1 to {MOST_LINES:,} rising numbers. Correct it."
        )
    return [_listed(f"{before}{number:0{len(first)}}{after}", where) for number in numbers]


def _text(path: Path, where: str) -> str:
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
        refuse_stand_in(head, where)
        if not is_text(head):
            raise LonghaulError(
                f"{where} is not text. Save the list uncompressed, as UTF-8; or, if this is the "
                "data itself, remove `list`."
            )
        if os.fstat(stream.fileno()).st_size <= LARGEST_LIST_BYTES:
            # Bytes of another encoding do no harm in a comment, and are refused in an address.
            text = decoded(head + stream.read(), fallback="utf-8")
            if text.count("\n") <= MOST_LINES:
                return text
    raise LonghaulError(
        f"{where} has more than {LARGEST_LIST_BYTES >> 20} MiB or {MOST_LINES:,} lines. Split the "
        "list, and give each part an id of its own."
    )


def _addresses(text: str, where: str) -> Iterator[Listed]:
    for number, line in _lines(text, where):
        if len(line) <= LONGEST_ADDRESS and (plain := _PLAIN.fullmatch(line)):
            yield Listed(line, line, plain[1])
        elif not _EMPTY_ROW.fullmatch(url := _COMMENT.sub("", line).strip()):
            quoted = _QUOTED.fullmatch(url)
            yield _listed(quoted[2].strip() if quoted else url, f"{where}, line {number},")


def _lines(text: str, where: str) -> Iterator[tuple[int, str]]:
    """The text's lines, or the cells of a table's column of addresses."""
    above = re.split(r"(?im)^(?:[^#\n]*https?|\w+)://", text, maxsplit=1)[0]
    table = find_table(text, where, lambda cells: any(plain_name(c) in _COLUMNS for c in cells))
    lines = text.split("\n")
    header = table.header.number if table else 0
    if not table or header > above.count("\n") or lines[header - 1].startswith("#"):
        yield from enumerate(lines, 1)
    elif len(table.names) == 1:
        below = list(enumerate(lines, 1))[header:]
        yield from ((n, line) for n, line in below if plain_name(line) not in _COLUMNS)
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


def _listed(url: str, where: str) -> Listed:
    host, name = host_of(url), public_address(url)
    if "\ufffd" in url:
        raise LonghaulError(f"{where} is not UTF-8. Save the list as UTF-8.")
    if host is None:
        # Not file:// either, or a list from elsewhere could name this machine's files.
        raise LonghaulError(
            f"{where} is not an http(s) address: {name[:80]!r}. Give each in full, as https://… or "
            "s3://…. Start any other line with #, or put it above a header with the column url."
        )
    if re.search(r"[\s\x00-\x1f]|[,;]$|[,;](?:https?|s3|gs|ftp)://", url):
        raise LonghaulError(
            f"{where} has more than an address. Put one on each line, with nothing beside it, and "
            "write a space in it as %20."
        )
    if fault := text_fault(url):
        raise LonghaulError(f"{where} {fault}")
    if not origin(url) and url != name:
        # Before an @ may stand a container or a user's home, and after a # more of a key.
        name += f"?{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    elif "?" in url.partition("#")[0]:
        name += f"?{fingerprint(url)[:16]}"
    return Listed(name, url, host)
