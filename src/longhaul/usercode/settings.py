"""The settings by which a config refers to a user's function or class."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    Tag,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from longhaul.schema import VERBATIM, Name, Settings

# Union tags. Error messages list them as choices, and omit them from a setting's path.
USER_CODE = "<file.py:name>"
BUILT_IN = "<built in>"
# YAML 1.1 parses numbers such as 1e-3 as strings.
EXPONENT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+")


def is_reference(text: Any) -> bool:
    """Returns whether a value looks like `file.py:name`. It may still be malformed."""
    return isinstance(text, str) and (":" in text or "." in text)


def split(reference: str) -> tuple[str, str]:
    """Splits a reference into its file or module, and the name in it."""
    place, _, name = reference.rpartition(":")
    return place, name


def _validate_reference(reference: str) -> str:
    place, name = (part.strip() for part in split(reference))
    dotted = [name] if place.endswith(".py") else [place, name]
    if "\0" in place or not all(word.isidentifier() for t in dotted for word in t.split(".")):
        raise ValueError(f"must be file.py:name or package.module:name, not {reference!r}")
    return f"{place}:{name}"


def _validate_params(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _validate_params(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_validate_params(item) for item in value]
    if isinstance(value, str) and EXPONENT.fullmatch(value) and math.isfinite(float(value)):
        return float(value)
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (is_number or isinstance(value, str | None)):
        raise ValueError(f"holds {value}, which is not a finite number or text. Put it in quotes")
    return value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _validate_files(value: Any) -> Any:
    paths = _wrap_in_list(value)
    if not isinstance(paths, list | tuple | dict) or not all(isinstance(p, str) for p in paths):
        raise ValueError(f"must be a list of files, folders or patterns, not {value!r}")
    return paths


Reference = Annotated[str, AfterValidator(_validate_reference)]
Params = Annotated[dict[str, Any], AfterValidator(_validate_params)]
Fields = Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_wrap_in_list)]


class UserCode(Settings):
    """A user's function or class, with its parameters."""

    # The setting that holds the reference.
    KEY: ClassVar[str] = "name"

    # Not normalised: to the user's code, 3 and 3.0 differ.
    params: Annotated[Params, VERBATIM] = Field(default_factory=dict)
    # In the config: extra files that following imports would not find. After planning: the sha256
    # of every file by name, and a digest of each environment variable by $NAME.
    code: Annotated[tuple[str, ...] | dict[str, str], BeforeValidator(_validate_files)] = ()
    # The version of the installed package that provides it. Planning fills it in if it is unset.
    version: str | None = None

    @property
    def reference(self) -> str:
        return str(getattr(self, self.KEY))

    def planned_as(self, reference: str, sha256s: dict[str, str]) -> Self:
        return self.model_copy(update={self.KEY: reference, "code": sha256s})

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        given = {cls.KEY: given} if isinstance(given, str) else given
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                known = ", ".join(sorted(cls.model_fields.keys() - {"step"}))
                raise ValueError(
                    f"has {key}, which is not one of {known}. If it is for your code, write "
                    f"params: {{{key}: …}}"
                )
        return given


class Named(UserCode):
    """Either `file.py:name`, or a mapping with that under `name` and its `params`."""

    name: Reference


@dataclass(frozen=True)
class ByName:
    """Annotates a union of settings that is discriminated by `key`: a built-in name or
    reference."""

    key: str

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        kinds = {self._tag(kind): handler.generate_schema(kind) for kind in get_args(union)}
        return core_schema.tagged_union_schema(kinds, self._pick)

    def _tag(self, kind: type[Settings]) -> str:
        names = get_args(kind.model_fields[self.key].annotation)
        return USER_CODE if issubclass(kind, UserCode) else str(names[0])

    def _pick(self, value: Any) -> str:
        name = value.get(self.key) if isinstance(value, dict) else getattr(value, self.key, value)
        return USER_CODE if is_reference(name) else str(name)


def _loss_kind(value: Any) -> str:
    return USER_CODE if is_reference(value) or isinstance(value, dict | Named) else BUILT_IN


# A model's loss is `Annotated[Annotated[Literal[…], BuiltIn] | UserLoss, EitherLoss]`.
BuiltIn, EitherLoss = Tag(BUILT_IN), Discriminator(_loss_kind)
UserLoss = Annotated[Named, Tag(USER_CODE)]


def with_each(value: Any, change: Callable[[UserCode], UserCode]) -> Any:
    """Applies `change` to every `UserCode` in settings, or in a dict or tuple of settings."""
    if isinstance(value, dict):
        return {name: with_each(item, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(with_each(item, change) for item in value)
    if isinstance(value, Settings):
        value = value.model_copy(update=with_each(dict(value), change))
    return change(value) if isinstance(value, UserCode) else value


def each_in(value: Any) -> Iterator[UserCode]:
    found: list[UserCode] = []

    def collect(spec: UserCode) -> UserCode:
        found.append(spec)
        return spec

    with_each(value, collect)
    return iter(found)
