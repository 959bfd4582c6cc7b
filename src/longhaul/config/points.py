"""A point of a sweep, and its name.

The name depends only on the point's own keys and values: not on their order, their spelling or the
other points. So the folders in results/ keep their names when a sweep is extended.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic.json_schema import SkipJsonSchema

from longhaul.config.parsing import is_text_key
from longhaul.schema import Effect, Settings, checksum, flattened
from longhaul.store.redaction import TOKEN, looks_secret, redacted

NAME_CHARACTERS, WORD_CHARACTERS, TAG_CHARACTERS = 80, 24, 6
NUMBER = re.compile(r"[-+]?(\d{1,99}(\.\d{0,99})?|\.\d{1,99})([eE][-+]?\d{1,2})?", re.ASCII)
WORD_OR_NUMBER = re.compile(rf"[a-z_]{{1,16}}|{NUMBER.pattern}")
# Points that differ only in settings of these names are repeats of one experiment.
REPEATS = ("seed", "fold")
PLAIN = re.compile(r"[A-Za-z0-9_-]+")


class Point(Settings):
    """Which sweep an experiment comes from, and the value that it takes for each matrix key."""

    sweep: str
    values: dict[str, Any]

    @property
    def group(self) -> str | None:
        """The name that it shares with the points that differ from it only in seed or fold."""
        others = {k: v for k, v in self.values.items() if k.rpartition(".")[2] not in REPEATS}
        return point_name(self.sweep, others) if others != self.values else None

    def as_read(self) -> "Point":
        return Point(sweep=self.sweep, values=_canonical("", self.values))


class SweepMember(Settings):
    """The base of both kinds of experiment. Expansion replaces `matrix` by the point's values."""

    matrix: Annotated[SkipJsonSchema[Point | None], Effect.NONE] = None


def point_name(sweep: str, values: Mapping[str, Any]) -> str:
    """As in `net-lr_0p001-width_8`."""
    labels = _labels(tuple(values))
    words = sorted(
        f"{labels[key]}_{_safe_word(key, _canonical(key, values[key]))}" for key in values
    )
    name = "-".join([sweep, *words])
    if len(name) <= NAME_CHARACTERS:
        return name
    return f"{name[: NAME_CHARACTERS - TAG_CHARACTERS - 1]}-{checksum(name)[:TAG_CHARACTERS]}"


def is_spelled_out(key: str, value: Any) -> bool:
    """Whether that string appears unchanged in a point's name."""
    return isinstance(value, str) and _safe_word(key, value) == value


def as_text(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, default=str, sort_keys=True)


@lru_cache
def _labels(keys: tuple[str, ...]) -> dict[str, str]:
    """The shortest unique suffix of each key. `model.name` is shortened to `model`."""
    parts = {key: re.findall(r"[A-Za-z0-9_-]+", key) for key in keys}
    for key, own in parts.items():
        if own[1:] and own[-1] == "name" and own[:-1] not in parts.values():
            parts[key] = own[:-1]
    labels = {}
    for key, own in parts.items():
        others = [other for name, other in parts.items() if name != key]
        count = 2 if key.endswith("]") else 1
        while count < len(own) and any(other[-count:] == own[-count:] for other in others):
            count += 1
        labels[key] = "_".join(own[-count:])
    return labels


def _canonical(key: str, value: Any) -> Any:
    """Normalise numbers: YAML reads 1e-3 as a string, and 3.0 must name the same point as 3."""
    if isinstance(value, dict):
        return {str(name): _canonical(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_canonical(key, item) for item in value]
    if isinstance(value, str) and NUMBER.fullmatch(value) and not is_text_key(key):
        value = int(value) if value.lstrip("+-").isdigit() else float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _safe_word(key: str, value: Any) -> str:
    """Names are visible in results/ and in SLURM's queue, so commands and secrets are hashed."""
    last = key.rpartition(".")[2]
    is_users = re.search(r"\b(params|env)\.", key) and looks_secret(last)
    is_group = redacted({last: value}) != {last: value} and not isinstance(value, dict)
    names = flattened(value) if isinstance(value, dict | list) else {}
    has_secret = any(looks_secret(n) and isinstance(names[n], str) for n in names)
    is_variable = re.search(r"\benv\.", key) and not WORD_OR_NUMBER.fullmatch(str(value))
    is_odd = is_users or is_variable or TOKEN.fullmatch(str(value))
    if (is_odd and isinstance(value, str)) or is_group or has_secret:
        return checksum(as_text(value))[:TAG_CHARACTERS]
    return _word(value)


def _word(value: Any) -> str:
    if _is_number(value) or (isinstance(value, str) and NUMBER.fullmatch(value)):
        return str(value).replace(".", "p").replace("+", "")
    if isinstance(value, list) and value and all(map(_is_number, value)):
        return "x".join(map(_word, value))
    if value == {}:
        return "on"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and PLAIN.fullmatch(value) and len(value) <= WORD_CHARACTERS:
        return value
    tag = checksum(as_text(value))[:TAG_CHARACTERS]
    return "-".join([*re.findall(r"[A-Za-z0-9_]+", _summary(value)[:WORD_CHARACTERS]), tag])


def _summary(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_summary, value))
    if isinstance(value, dict):
        rest = (f"{key} {_summary(value[key])}" for key in sorted(value.keys() - {"name"}))
        return " ".join([_summary(value.get("name", "")), *rest]).strip()
    if isinstance(value, str):
        # Keep only the file name of a path or URL: the rest may hold a password or a signature.
        return re.sub(r"^\w+://[^/]*|[?#].*", "", value).rstrip("/").rpartition("/")[2]
    return _word(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
