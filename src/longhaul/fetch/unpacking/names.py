"""Converts archive members' names to safe paths, and builds the errors about them.

tarfile's `data` filter is not enough: it does not cover zips, allows backslashes, and silently
makes absolute paths relative.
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
        raise bad_member_error(name, "could land outside its folder")
    if "\0" in path or not (parts or member.kind == "folder"):
        raise bad_member_error(name, "is not a valid file name")
    check_length("/".join(parts))
    return parts


def link_target(member: Member, parts: list[str], name: str) -> str:
    """Return a link's target, relative to its archive. A symlink is relative to its own folder."""
    link = _with_slashes(member.link)
    start = parts[:-1] if member.kind == "symlink" else []
    target = posixpath.normpath(posixpath.join(*start, link))
    if _is_absolute(link) or target.partition("/")[0] == "..":
        raise bad_member_error(name, f"is a link to {quoted(member.link)}, outside its archive")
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


def is_macos_metadata(parts: list[str], content: Stream) -> bool:
    if "__MACOSX" in parts:
        return True
    return bool(parts) and parts[-1].startswith("._") and content.peek(4) == _APPLE_DOUBLE


def without_suffixes(path: str, layers: int) -> str:
    for _ in range(layers):
        stem, suffix = posixpath.splitext(path)
        if suffix.lower() in _COMPRESSION_SUFFIXES:
            path = stem
    return path


def bad_member_error(name: str, problem: str) -> UnpackError:
    return UnpackError(f"the member {name} {problem}. Make the archive again without it.")


def name_clash_error(path: str) -> UnpackError:
    return UnpackError(
        f"the name {quoted(path)} is used twice, by duplicate members or by a file and a folder. "
        "Make the archive again with distinct names."
    )


def empty_archive_error(name: str) -> UnpackError:
    return UnpackError(
        f"{name} is an empty archive: it holds no files. Get a copy that holds the data."
    )
