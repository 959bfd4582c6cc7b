"""Reading a list of addresses, as people save one."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import fingerprint, origin, public_address
from longhaul.fetch.stand_ins import HEAD_BYTES, refuse_stand_in

# Most lines need no closer look, which matters to a dry run.
_PLAIN = re.compile(r"https?://([a-z0-9.-]+)(?::[0-9]{1,4})?/[\w./%~+=-]*", re.ASCII)
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\x1a"))
_COMMENT = re.compile(r"(^|\s)#.*")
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


def _text(path: Path, where: str) -> str:
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
        refuse_stand_in(head, where)
        is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in head and not is_utf16:
            raise LonghaulError(
                f"{where} is not text. Save the list uncompressed, as UTF-8; or, if this is the "
                "data itself, remove `list`."
            )
        # Bytes of another encoding do no harm in a comment, and are refused in an address.
        return (head + stream.read()).decode("utf-16" if is_utf16 else "utf-8-sig", "replace")


def _addresses(text: str, where: str) -> Iterator[Listed]:
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if plain := _PLAIN.fullmatch(line):
            yield Listed(line, line, plain[1])
        elif url := _COMMENT.sub("", line.translate(_INVISIBLE)).strip():
            quoted = _QUOTED.fullmatch(url)
            yield _listed(quoted[2].strip() if quoted else url, f"{where}, line {number},")


def _listed(url: str, where: str) -> Listed:
    source, name = origin(url), public_address(url)
    if "\ufffd" in url:
        raise LonghaulError(f"{where} is not UTF-8. Save the list as UTF-8.")
    if source is None:
        # Not file:// either, or a list from elsewhere could name this machine's files.
        raise LonghaulError(
            f"{where} is not an http(s) address: {name[:80]!r}. Give each in full, and start any "
            "other line with #."
        )
    if re.search(r"[\s\x00-\x1f]|[,;]$|[,;]https?://", url):
        raise LonghaulError(
            f"{where} has more than an address. Put one on each line, with nothing beside it, and "
            "write a space in it as %20."
        )
    has_query = "?" in url.partition("#")[0]
    return Listed(f"{name}?{fingerprint(url)[:16]}" if has_query else name, url, source[1])
