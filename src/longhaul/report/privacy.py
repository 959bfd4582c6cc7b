"""A report gets passed around, so passwords and tokens are taken out of all that goes into it.

Users' settings are redacted before they come here. This is for the text that is shown all the same:
what is public, what results hold, and addresses.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from longhaul.fetch.addresses import public_address
from longhaul.store.redaction import HIDDEN, LEAST_SECRET_CHARACTERS

# Each is sought in every text. Any more are still hidden where they are named.
MOST_SECRETS = 1000

_WORD = (
    r"(?:token|secret|password|passwd|passphrase|credentials?|authorization|cookie"
    r"|(?:api|access|private|secret)[-_]?key|(?<![a-z])(?:pass|auth|pat))"
)
_NAME = re.compile(rf"{_WORD}$", re.IGNORECASE)
_ADDRESS = re.compile(r"""(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*://[^\s"'<>`]+""", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"']+)"""
# Each matches what leads up to a secret as group 1, and then the secret.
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
    """With a mark where a query has been left out, since the rest may not lead to the file."""
    if url.lower().startswith("file:"):
        return f"file:…/{url.rstrip('/').rpartition('/')[2]}"
    return public_address(url) + "?…" * ("?" in url)


def secrets_in(text: str) -> list[str]:
    """What its place in a command shows to be one."""
    found = [m[0][len(m[1]) :].strip("\"'") for p in _IN_TEXT for m in p.finditer(text)]
    found += re.findall(r"://[^/\s:@]*:([^\s@]+)@", text)
    # Without the shell's operator after it, and without a header's scheme or a user's name.
    found += [re.split("[;&|)]", each)[0] for each in found]
    found += [re.split("[: ]", each)[-1] for each in found]
    return [each for each in found if not each.startswith(("$", "{"))]


class Censor:
    """It goes by what a value is called, by its place in a command, and by the environment."""

    def __init__(self, variables: Iterable[str] = ()) -> None:
        """`variables` are known to hold secrets, whatever their names suggest."""
        names = {*variables, *filter(_NAME.search, os.environ)}
        self._known: list[str] = []
        for name in names:
            self._learn(os.environ.get(name, ""))

    def __call__(self, value: Any, name: str = "") -> Any:
        """A JSON value, less its secrets. `name` is what it is called."""
        if isinstance(value, dict):
            return {self._text(key): self(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            # In a command's list of words, a flag names the word after it.
            flags = ["", *(each if str(each).startswith("-") else "" for each in value)]
            return [self(item, str(flag) or name) for item, flag in zip(value, flags, strict=False)]
        is_pin = isinstance(value, int) and "passw" in name.lower()
        if (isinstance(value, str) or is_pin) and _NAME.search(name):
            self._learn(str(value))
            return HIDDEN
        return self._text(value) if isinstance(value, str) else value

    def _learn(self, secret: str) -> None:
        """It may turn up again under no name, as in what a command prints."""
        secret = secret.strip()
        if len(secret) >= LEAST_SECRET_CHARACTERS and len(self._known) < MOST_SECRETS:
            self._known = sorted({*self._known, secret}, key=len, reverse=True)

    def _text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        text = _ADDRESS.sub(lambda match: shown_address(match[0]), text)
        for pattern in _IN_TEXT:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        # A file's name may hold bytes that are no text.
        return text.encode(errors="replace").decode()
