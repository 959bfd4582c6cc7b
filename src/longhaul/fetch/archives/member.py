"""An archive member, and the handling of its name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["file", "folder", "symlink", "hardlink", "special"]


@dataclass(frozen=True)
class Member:
    """One entry, with its raw name. Read `chunks` before asking for the next member."""

    name: str
    kind: Kind
    size: int = 0
    chunks: Iterable[bytes] = ()
    link: str = ""


def quoted(name: str) -> str:
    """Return a member's name, escaped and shortened for a message."""
    return repr(name if len(name) <= 200 else f"{name[:100]}…{name[-100:]}")


def decode_name(name: bytes, fallback_encoding: str) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(fallback_encoding)
