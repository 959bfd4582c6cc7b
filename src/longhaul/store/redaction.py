"""Redacts users' commands, parameters and variables for receipts, logs and the report.

Any of that text may be a secret, whatever its name. So only what is known to be safe is shown:
numbers, booleans, placeholders, option names, and what the config lists as `public`. The rest is
replaced by a marker with four digits of its checksum, enough to tell two values apart.
"""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from typing import Any

from longhaul.schema import checksum
from longhaul.store.receipt import Receipt

HIDDEN = "[hidden]"
HIDDEN_PART = re.compile(r"\[hidden( [0-9a-f]{4})?\]")
# Listing this in `public` shows the text of all commands.
COMMAND = "command"
# A shorter value would match by chance.
MIN_SECRET_CHARACTERS = 6

# A long mixed run of letters and digits is treated as a secret, whatever its name.
TOKEN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16,}")

# Settings that hold values by name, and settings that hold a command or a list of them.
_GROUPS, _COMMANDS = ("params", "env", "environment"), (COMMAND, "sh")
_PLACEHOLDER = r"\{[a-z]+(?:\.[\w-]+)?\}"
_SAFE_VALUE = re.compile(
    rf"[-+]?\d{{0,10}}(\.\d*)?([eE][-+]?\d+)?|true|false|{HIDDEN_PART.pattern}"
    rf"|(\$[A-Z_]+|\$\{{\w+\}}|{_PLACEHOLDER}|[/:])+"
)
# A placeholder, optionally followed by a file name, as in {code}/fit.py.
_PATH = rf"{_PLACEHOLDER}(?:/[\w/.-]+\.[a-z0-9]{{1,5}}(?![\w/.-]))?"
_SAFE_WORD = re.compile(rf"--[a-z][a-z_-]{{0,30}}=?|-[a-zA-Z]|[|&<>;]+|{_PATH}")
_PROGRAM = re.compile(r"[a-z]{1,12}\d?(\.\d+)?")
_SECRET_WORD = re.compile(
    r"token(?!s|i[sz])|secret|passw|passphrase|passcode|credential|authoriz|cookie|apikey"
    r"|(?<![a-z])(key|pass|pwd|pw|pin|pat|auth|creds?)(?![a-z])"
)


def looks_secret(name: str) -> bool:
    """Guesses from a name whether its value is a secret. It is only ever used to hide more."""
    return bool(_SECRET_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def without_secrets(text: str) -> str:
    """Hides secret environment variables in text, since a library's error may quote a token."""
    for name, value in os.environ.items():
        if looks_secret(name) and len(value) >= MIN_SECRET_CHARACTERS and not os.path.exists(value):
            text = text.replace(value, HIDDEN)
    return text


def redacted(settings: Any, public: Collection[str] = ()) -> Any:
    """Redacts settings given as JSON values. `public` lists what to show, as NAME or NAME=VALUE."""
    if isinstance(settings, list | tuple):
        return [redacted(item, public) for item in settings]
    if not isinstance(settings, dict):
        return settings
    result = {}
    for name, value in settings.items():
        if name in _GROUPS and isinstance(value, dict):
            result[name] = _value(value, "", public)
        elif name in _COMMANDS and COMMAND not in public and isinstance(value, str):
            result[name] = redacted_command(value)
        elif name in _COMMANDS and COMMAND not in public and isinstance(value, list | tuple):
            result[name] = [redacted_command(str(each)) for each in value]
        else:
            result[name] = redacted(value, public)
    return result


def redacted_command(command: str) -> str:
    """Redacts a command, as in `python {code}/fit.py --lr {params.lr} --password … [hidden
    3fa1]`."""
    if HIDDEN_PART.fullmatch(command[command.rfind("[") :]):
        return command
    words = re.findall(rf"{_PATH}|(?<!\S)--[\w-]+=|(?:(?!{_PLACEHOLDER})\S)+", command)
    result = [
        word if _SAFE_WORD.fullmatch(word) or (not index and _PROGRAM.fullmatch(word)) else "…"
        for index, word in enumerate(words)
    ]
    if result == words:
        return command
    return " ".join([*(word for word, _ in groupby(result)), _mark(command)])


def redacted_receipt(receipt: Receipt) -> Receipt:
    parts = {"settings": receipt.settings, "facts": receipt.facts, "run": receipt.run}
    return replace(receipt, **redacted_record(parts))


def redacted_record(record: dict[str, Any]) -> dict[str, Any]:
    """Redacts any record that has a receipt's `settings`, `facts` and `run`."""
    facts, run = dict(record["facts"]), dict(record["run"])
    if "conditions" in facts:
        facts["conditions"] = list(map(_condition, facts["conditions"]))
    if isinstance(run.get("container"), list):
        run["container"] = redacted_command(" ".join(run["container"]))
    return record | {"settings": redacted(record["settings"]), "facts": facts, "run": run}


def _condition(met: dict[str, str]) -> dict[str, str]:
    kind, _, command = met["condition"].partition(" ")
    if kind != "sh:":
        return met
    seen = met["seen"].partition(" after printing")[0]
    return {"condition": f"sh: {redacted_command(command)}", "seen": seen}


def _value(value: Any, name: str, public: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _value(item, name if name in public else key, public)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_value(item, name, public) for item in value]
    if name in public or f"{name}={value}" in public or isinstance(value, bool | None):
        return value
    is_safe = bool(_SAFE_VALUE.fullmatch(str(value)))
    if looks_secret(name) and (not is_safe or re.fullmatch(r"\d{4,}", str(value))):
        return HIDDEN
    return value if is_safe else _mark(value)


def _mark(value: Any) -> str:
    return f"[hidden {checksum(value)[:4]}]"
