"""Finding strings in a config that are not valid as paths or command arguments."""

import os
import re
from collections.abc import Iterator
from typing import Any

from longhaul.config.layers import SABATH
from longhaul.config.messages import Location
from longhaul.paths import ADDRESS

# Their values may be paths on this machine.
PATH_KEYS = {"store", "results", "path", "init_from", "code", "git", "url", SABATH, "manifest"}
# Matches user-chosen names in a dotted key, which must not be mistaken for `env` or `params`.
NAMES = re.compile(r"(^datasets|^experiments|\.files|(?<=\.matrix)(\.dataset)?\.run)\.[^.]+")
# Linux's NAME_MAX, and its PATH_MAX minus room for the paths inside a store.
MOST_NAME_BYTES, MOST_PATH_BYTES = 255, 3000


def unusable_text(value: Any, where: Location = ()) -> Iterator[tuple[Location, str]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from unusable_text(key, where) if not str(key).isprintable() else ()
            yield from unusable_text(item, (*where, key))
    elif isinstance(value, str) and (problem := _fault(value, where)):
        yield where, problem


def _fault(text: str, where: Location) -> str | None:
    if "\0" in text:
        return "has a NUL character, which no path or command can take. Remove it."
    if re.search("[\ud800-\udfff]", text):
        return "has half of a character, or a byte that is not UTF-8. Type the character itself."
    if where in (("store",), ("results",)) and ADDRESS.match(text):
        return "is an address, and must be a folder that this machine has mounted. Give its path."
    if not _is_path(where) or re.match(r"(?!file:)\w+://", text):
        return None
    if not text:
        return "is empty. Give it a value, or null to remove it."
    if os.path.expanduser(text).startswith("~"):
        user, _, _ = text[1:].partition("/")
        return f"starts in the home of {user}, who is no user here. Write ~/ or ./ first."
    path = text.encode()
    if len(path) > MOST_PATH_BYTES or max(map(len, path.split(b"/"))) > MOST_NAME_BYTES:
        return "is too long for a path. Correct it."
    return None


def _is_path(where: Location) -> bool:
    # A matrix key is itself dotted, so join the keys and split them again.
    name = ".".join(key for key in where if isinstance(key, str))
    words = NAMES.sub(r"\1", re.sub(r"\[\d+\]", ".", name)).strip(".").split(".")
    return words[-1] in PATH_KEYS and not {"params", "env"}.intersection(words)
