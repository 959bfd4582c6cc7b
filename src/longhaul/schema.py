"""The base class of all settings: strict validation, and which settings enter a task's key."""

import enum
import hashlib
import json
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveInt,
    StringConstraints,
    model_validator,
)
from pydantic_core import PydanticCustomError


class Effect(enum.Enum):
    """Marks a setting that is left out of the key. All others are assumed to affect the result."""

    NONE = "cannot change a bit"
    ROUNDING = "changes only rounding; the receipt records it"


# Marks a setting that enters the key without normalisation, since the user's code receives it.
VERBATIM = object()
# The entry under which a key has `Settings.PLUGIN_VERSION`.
PLUGIN_VERSION = "plugin_version"


class Settings(BaseModel):
    """A frozen group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # Set when a plugin is loaded, on its model, steps and simulations.
    PLUGIN_VERSION: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _reject_bools_as_numbers(cls, given: Any) -> Any:
        # Numbers are coerced, since YAML reads 1e-3 as text. That must not turn `yes` into 1.
        for name, field in cls.model_fields.items() if isinstance(given, dict) else ():
            value = given.get(name)
            is_switch = bool in (field.annotation, *get_args(field.annotation))
            items = value if isinstance(value, list) else [value]
            if not is_switch and any(isinstance(item, bool) for item in items):
                raise PydanticCustomError("not_a_switch", "{key} is not a switch", {"key": name})
        return given


def as_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


# (rows, columns); a single number is used for both.
Pair = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(as_pair)]

# Names become folders and Snakemake targets.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]


def key_settings(value: Any) -> Any:
    """Return the settings that enter a task's key, as JSON values.

    None is left out, so a setting that is added later and defaults to None changes no key.
    """
    if isinstance(value, Settings):
        return {
            name: getattr(value, name)
            if VERBATIM in field.metadata
            else key_settings(getattr(value, name))
            for name, field in type(value).model_fields.items()
            if getattr(value, name) is not None
            and not any(isinstance(note, Effect) for note in field.metadata)
        } | ({PLUGIN_VERSION: value.PLUGIN_VERSION} if value.PLUGIN_VERSION else {})
    if isinstance(value, dict):
        return {name: key_settings(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [key_settings(item) for item in value]
    # 3 and 3.0, or 0.0 and -0.0, are one value.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def checksum(value: Any) -> str:
    """Return the sha256 of a JSON value in canonical form."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted names. A step in a list is named like `prepare[0].crop`."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        parts = {
            f"{name}[{n}].{item.get('step', '')}".removesuffix("."): item
            for n, item in enumerate(value)
        }
    elif isinstance(value, dict):
        parts = {f"{name}.{key}".lstrip("."): item for key, item in value.items()}
    else:
        return {name: value}
    return {k: v for key, item in parts.items() for k, v in flattened(item, key).items()}


def text_as_list(value: Any) -> Any:
    """A validator for a list of texts, so that a single one needs no brackets."""
    return [value] if isinstance(value, str) else value
