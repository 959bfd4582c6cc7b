"""What receipts, logs and the report show of a user's commands, parameters and variables.

Any text of those may be a secret, whatever it is called. So only what is known to be safe is shown:
numbers, switches, placeholders, the names of options, and what the config calls `public`. The rest
becomes a mark with four digits of its checksum, which is enough to tell two values apart.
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
# In `public`, it stands for the text of all commands.
COMMAND = "command"
# A shorter value would match by chance.
LEAST_SECRET_CHARACTERS = 6

# Such a run of letters and digits is a secret under any name.
TOKEN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16,}")

# Groups of values by name; and a command, or a list of them.
_GROUPS, _COMMANDS = ("params", "env", "environment"), (COMMAND, "sh")
_PLACEHOLDER = r"\{[a-z]+(?:\.[\w-]+)?\}"
_SAFE_VALUE = re.compile(
    rf"[-+]?\d{{0,10}}(\.\d*)?([eE][-+]?\d+)?|true|false|{HIDDEN_PART.pattern}"
    rf"|(\$[A-Z_]+|\$\{{\w+\}}|{_PLACEHOLDER}|[/:])+"
)
# With a file in the folder that it stands for.
_PATH = rf"{_PLACEHOLDER}(?:/[\w/.-]+\.[a-z0-9]{{1,5}}(?![\w/.-]))?"
_SAFE_WORD = re.compile(rf"--[a-z][a-z_-]{{0,30}}=?|-[a-zA-Z]|[|&<>;]+|{_PATH}")
_PROGRAM = re.compile(r"[a-z]{1,12}\d?(\.\d+)?")
_SECRET_WORD = re.compile(
    r"token(?!s|i[sz])|secret|passw|passphrase|passcode|credential|authoriz|cookie|apikey"
    r"|(?<![a-z])(key|pass|pwd|pw|pin|pat|auth|creds?)(?![a-z])"
)


def looks_secret(name: str) -> bool:
    """A guess, which may hide more than is otherwise hidden, and never less."""
    return bool(_SECRET_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def without_secrets(text: str) -> str:
    """A library's error may quote a token that it took from the environment."""
    for name, value in os.environ.items():
        if (
            looks_secret(name)
            and len(value) >= LEAST_SECRET_CHARACTERS
            and not os.path.exists(value)
        ):
            text = text.replace(value, HIDDEN)
    return text


def redacted(settings: Any, public: Collection[str] = ()) -> Any:
    """Settings as JSON values. `public` holds names, and NAME=VALUE for one value of a name."""
    if isinstance(settings, list | tuple):
        return [redacted(item, public) for item in settings]
    if not isinstance(settings, dict):
        return settings
    shown = {}
    for name, value in settings.items():
        if name in _GROUPS and isinstance(value, dict):
            shown[name] = _value(value, "", public)
        elif name in _COMMANDS and COMMAND not in public and isinstance(value, str):
            shown[name] = redacted_command(value)
        elif name in _COMMANDS and COMMAND not in public and isinstance(value, list | tuple):
            shown[name] = [redacted_command(str(each)) for each in value]
        else:
            shown[name] = redacted(value, public)
    return shown


def redacted_command(command: str) -> str:
    """As in `python {code}/fit.py --lr {params.lr} --password … [hidden 3fa1]`."""
    if HIDDEN_PART.fullmatch(command[command.rfind("[") :]):
        return command
    words = re.findall(rf"{_PATH}|(?<!\S)--[\w-]+=|(?:(?!{_PLACEHOLDER})\S)+", command)
    shown = [
        word if _SAFE_WORD.fullmatch(word) or (not place and _PROGRAM.fullmatch(word)) else "…"
        for place, word in enumerate(words)
    ]
    if shown == words:
        return command
    return " ".join([*(word for word, _ in groupby(shown)), _mark(command)])


def redacted_receipt(receipt: Receipt) -> Receipt:
    parts = {"settings": receipt.settings, "facts": receipt.facts, "run": receipt.run}
    return replace(receipt, **redacted_record(parts))


def redacted_record(record: dict[str, Any]) -> dict[str, Any]:
    """Of anything that has a receipt's `settings`, `facts` and `run`."""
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
