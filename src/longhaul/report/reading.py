"""Reads a stage's metrics and tables with size limits, since users' commands write them too."""

import json
from pathlib import Path
from typing import Any

MAX_BYTES = 32 * 2**20
MAX_VALUES = 5_000_000
MAX_DEPTH = 32
# The limit on all dotted names together. Flattening repeats a long name for each value below it.
MAX_NAME_CHARACTERS = 2**28


class Unreadable(Exception):
    """A file cannot be read. The message starts with the file's name, and has no full stop."""


def read_limited(path: Path) -> bytes:
    try:
        # Reading a named pipe would block forever.
        if path.exists() and not path.is_file():
            raise Unreadable(f"{path.name} is not a file")
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read ({error.strerror})") from None
    if len(content) > MAX_BYTES:
        raise _too_much(path, f"{MAX_BYTES // 2**20} MiB")
    return content


def check_value_count(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise _too_much(path, f"{MAX_VALUES:,} values")


def read_json_object(path: Path) -> dict[str, Any]:
    content = read_limited(path)
    check_value_count(path, sum(map(content.count, (b",", b"[", b"{"))))
    try:
        found = json.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except ValueError as error:
        raise Unreadable(f"{path.name} is not JSON ({error})") from None
    except RecursionError:
        raise _too_much(path, f"{MAX_DEPTH} levels") from None
    if not isinstance(found, dict):
        raise Unreadable(f"{path.name} is not a JSON object")
    _require_flat_enough(path, found)
    return found


def _require_flat_enough(path: Path, found: dict[str, Any]) -> None:
    # Each object or list at one depth, with the length of its dotted name.
    level: list[tuple[Any, int]] = [(found, 0)]
    characters = 0
    for _ in range(MAX_DEPTH):
        below = []
        for group, length in level:
            named = group.items() if isinstance(group, dict) else (("", item) for item in group)
            # Flattening also adds an object's `step` to its name in a list.
            length += len(str(group.get("step", ""))) if isinstance(group, dict) else 0
            characters += length * len(group)
            below += [(v, length + len(k)) for k, v in named if v and isinstance(v, dict | list)]
        level = below
    if level:
        raise _too_much(path, f"{MAX_DEPTH} levels")
    if characters > MAX_NAME_CHARACTERS:
        raise _too_much(path, f"{MAX_NAME_CHARACTERS:,} characters in its values' dotted names")


def _too_much(path: Path, limit: str) -> Unreadable:
    return Unreadable(
        f"{path.name} has more than {limit}. Keep a summary in it, and the rest in another file"
    )
