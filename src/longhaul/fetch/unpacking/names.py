"""Turning members' names into safe paths, and the errors that name them.

tarfile's `data` filter would not do: it serves no zip, lets backslashes through, and moves an
absolute path into the folder in silence.
"""

import posixpath
import re

from longhaul.fetch.archives import Member, quoted
from longhaul.fetch.compression import Stream, UnpackError

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 1024
MAX_PATH_PARTS = 100
SOURCE = "the file"

_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_COMPRESSION_SUFFIXES = {".gz", ".gzip", ".bgz", ".bz2", ".bzip2", ".xz", ".zst", ".zstd"}


def _with_slashes(path: str) -> str:
    """Some Windows tools separate folders by backslashes."""
    return path.replace("\\", "/")


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:/", path))


def safe_parts(member: Member, name: str) -> list[str]:
    path = _with_slashes(member.name)
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if _is_absolute(path) or ".." in parts:
        raise refused(name, "could land outside its folder")
    if "\0" in path or not (parts or member.kind == "folder"):
        raise refused(name, "is not a valid file name")
    check_length("/".join(parts))
    return parts


def link_target(member: Member, parts: list[str], name: str) -> str:
    """Where a link points, relative to its archive. Only a symlink starts from its own folder."""
    link = _with_slashes(member.link)
    start = parts[:-1] if member.kind == "symlink" else []
    target = posixpath.normpath(posixpath.join(*start, link))
    if _is_absolute(link) or target.partition("/")[0] == "..":
        raise refused(name, f"is a link to {quoted(member.link)}, outside its archive")
    check_length(target)
    return target


def check_length(path: str) -> None:
    encoded = path.encode()
    parts = encoded.split(b"/")
    if (
        len(encoded) > MAX_PATH_BYTES
        or len(parts) > MAX_PATH_PARTS
        or max(map(len, parts)) > MAX_NAME_BYTES
    ):
        raise UnpackError(
            f"the name {quoted(path)} is too long: the limits are {MAX_NAME_BYTES} bytes a part, "
            f"{MAX_PATH_PARTS} parts and {MAX_PATH_BYTES} bytes in all. "
            "Make the archive again with a shorter name."
        )


def is_macos_litter(parts: list[str], content: Stream) -> bool:
    if "__MACOSX" in parts:
        return True
    return bool(parts) and parts[-1].startswith("._") and content.peek(4) == _APPLE_DOUBLE


def without_suffixes(path: str, layers: int) -> str:
    for _ in range(layers):
        stem, suffix = posixpath.splitext(path)
        if suffix.lower() in _COMPRESSION_SUFFIXES:
            path = stem
    return path


def refused(name: str, fault: str) -> UnpackError:
    return UnpackError(f"the member {name} {fault}. Make the archive again without it.")


def clash(path: str) -> UnpackError:
    return UnpackError(
        f"the name {quoted(path)} is used twice, by duplicate members or by a file and a folder. "
        "Make the archive again with distinct names."
    )


def empty(name: str) -> UnpackError:
    return UnpackError(
        f"{name} is an empty archive: it holds no files. Get a copy that holds the data."
    )
