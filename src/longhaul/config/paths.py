"""Text in a config that no file system or program can take."""

import os
from collections.abc import Iterator
from typing import Any

from longhaul.config.layers import SABATH
from longhaul.config.messages import Location

# Their values may be paths on this machine.
PATH_KEYS = {"store", "results", "path", "init_from", "git", "url", SABATH, "manifest"}


def unusable_text(value: Any, where: Location = ()) -> Iterator[tuple[Location, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from unusable_text(item, (*where, key))
    elif isinstance(value, str) and "\0" in value:
        yield where, "has a NUL character, which no path or command can take. Remove it."
    elif isinstance(value, str) and os.path.expanduser(value).startswith("~") and _is_path(where):
        user, _, _ = value[1:].partition("/")
        yield where, f"starts in the home of {user}, who is no user here. Write ~/ or ./ first."


def _is_path(where: Location) -> bool:
    # A matrix key is several words.
    words = ".".join(key for key in where if isinstance(key, str)).split(".")
    return words[-1] in PATH_KEYS and not {"params", "env"}.intersection(words)
