"""Removes passwords and tokens from everything that goes into a report, since reports are shared.

Users' settings are already redacted by `store.redaction`. This covers the text that is still shown:
`public` values, the contents of results, and URLs.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from longhaul.fetch.addresses import is_local, public_address
from longhaul.store.redaction import HIDDEN, MIN_SECRET_CHARACTERS

# Every known secret is searched for in every text. Any beyond this are still hidden by name.
MAX_SECRETS = 1000

_WORD = (
    r"(?:token|secret|password|passwd|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|private|secret)[-_]?key|(?<![a-z])(?:pass|auth|pat))"
)
# Narrower than `looks_secret`, which would also hide each receipt's `key`, and every path in $PWD.
_NAME = re.compile(rf"{_WORD}$", re.IGNORECASE)
_ADDRESS = re.compile(r"""(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*://[^\s"'<>`]+""", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"']+)"""
# Each matches a secret's prefix as group 1, and then the secret.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""((?:authorization|cookie):\s*)[^"'\n]+""",
        rf"(\bbearer\s+){_VALUE}",
        rf"""({_WORD}["']?\s*[=:]\s*){_VALUE}""",
        rf"((?<!\S)--?(?:[\w-]{{0,40}}){_WORD}\s+)(?!-){_VALUE}",
        r"""((?<!\S)(?:-u|--user|--proxy-user)[\s=]*+)(?:"[^":]*:[^"]*"|'[^':]*:[^']*'|\S*:\S+)""",
    )
]


def shown_address(url: str) -> str:
    """Returns a URL that is safe to show. A dropped query is marked, since the URL may need it."""
    if is_local(url):
        return f"file:…/{url.rstrip('/').rpartition('/')[2]}"
    return public_address(url) + "?…" * ("?" in url)


def secrets_in(text: str) -> list[str]:
    """Returns the strings that are secrets by their position in a command, as after --password."""
    found = [m[0][len(m[1]) :].strip("\"'") for p in _IN_TEXT for m in p.finditer(text)]
    found += re.findall(r"://[^/\s:@]*:([^\s@]+)@", text)
    # Also each without a trailing shell operator, and without a header's scheme or a user name.
    found += [re.split("[;&|)]", each)[0] for each in found]
    found += [re.split("[: ]", each)[-1] for each in found]
    return [each for each in found if not each.startswith(("$", "{"))]


class Censor:
    """Hides secrets, which it finds by name, by position in a command, and from the environment."""

    def __init__(self, variables: Iterable[str] = ()) -> None:
        """`variables` are known to hold secrets, whatever their names suggest."""
        names = {*variables, *filter(_NAME.search, os.environ)}
        self._known: list[str] = []
        for name in names:
            self._learn(os.environ.get(name, ""))

    def __call__(self, value: Any, name: str = "") -> Any:
        """Returns a JSON value with its secrets hidden. `name` is the value's key."""
        if isinstance(value, dict):
            return {self._text(key): self(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            # In an argument list, a flag is the name of the argument after it.
            flags = ["", *(each if str(each).startswith("-") else "" for each in value)]
            return [self(item, str(flag) or name) for item, flag in zip(value, flags, strict=False)]
        is_pin = isinstance(value, int) and "passw" in name.lower()
        if (isinstance(value, str) or is_pin) and _NAME.search(name):
            self._learn(str(value))
            return HIDDEN
        return self._text(value) if isinstance(value, str) else value

    def _learn(self, secret: str) -> None:
        """Remembers a secret, since it may appear again without its name, as in a command's
        output."""
        secret = secret.strip()
        if len(secret) >= MIN_SECRET_CHARACTERS and len(self._known) < MAX_SECRETS:
            self._known = sorted({*self._known, secret}, key=len, reverse=True)

    def _text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        text = _ADDRESS.sub(lambda match: shown_address(match[0]), text)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        # A file name may contain bytes that are not valid text.
        return text.encode(errors="replace").decode()
