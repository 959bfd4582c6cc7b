"""How the config names a function or class of the user's."""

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

# Among the kinds of a union. Messages list it as a choice, and leave it out of a key's path.
OWN = "<file.py:name>"
BUILT_IN = "<built in>"
# YAML 1.1 reads these as text.
EXPONENT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+")


def is_reference(text: Any) -> bool:
    """Whether it is meant as one. It may yet be malformed."""
    return isinstance(text, str) and (":" in text or "." in text)


def split(reference: str) -> tuple[str, str]:
    """The file or module, and the name within it."""
    place, _, name = reference.rpartition(":")
    return place, name


def _well_formed(reference: str) -> str:
    place, name = (part.strip() for part in split(reference))
    dotted = [name] if place.endswith(".py") else [place, name]
    if "\0" in place or not all(word.isidentifier() for t in dotted for word in t.split(".")):
        raise ValueError(f"must be file.py:name or package.module:name, not {reference!r}")
    return f"{place}:{name}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str) and EXPONENT.fullmatch(value) and math.isfinite(float(value)):
        return float(value)
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (is_number or isinstance(value, str | None)):
        raise ValueError(f"holds {value}, which is no finite number or text. Put it in quotes")
    return value


def _one_is_a_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _files(value: Any) -> Any:
    paths = _one_is_a_list(value)
    if not isinstance(paths, list | tuple | dict) or not all(isinstance(p, str) for p in paths):
        raise ValueError(f"must be a list of files, folders or patterns, not {value!r}")
    return paths


Reference = Annotated[str, AfterValidator(_well_formed)]
Fields = Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_one_is_a_list)]


class OwnCode(Settings):
    """A function or class of the user's, with its parameters."""

    # The setting that holds the reference.
    KEY: ClassVar[str] = "name"

    # To the user's code, 3 and 3.0 are different things.
    params: Annotated[dict[str, Any], AfterValidator(_plain), VERBATIM] = Field(
        default_factory=dict
    )
    # As typed, the files that no import shows. Once planned, the sha256 of every file by its name,
    # and a digest of each variable that they read by its $NAME.
    code: Annotated[tuple[str, ...] | dict[str, str], BeforeValidator(_files)] = ()
    # Of the installed package that provides it. Planning fills it in, if the config does not.
    version: str | None = None

    @property
    def reference(self) -> str:
        return str(getattr(self, self.KEY))

    def planned_as(self, reference: str, sha256s: dict[str, str]) -> Self:
        return self.model_copy(update={self.KEY: reference, "code": sha256s})

    @model_validator(mode="before")
    @classmethod
    def _as_users_write_it(cls, given: Any) -> Any:
        given = {cls.KEY: given} if isinstance(given, str) else given
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                known = ", ".join(sorted(cls.model_fields.keys() - {"step"}))
                raise ValueError(
                    f"has {key}, which is none of {known}. If it is for your code, write "
                    f"params: {{{key}: …}}"
                )
        return given


class Named(OwnCode):
    """`file.py:name`, or that under `name` with its parameters beside it."""

    name: Reference


@dataclass(frozen=True)
class ByName:
    """Annotates a union of settings, among which `key` picks: a built-in name, or a reference."""

    key: str

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        kinds = {self._tag(kind): handler.generate_schema(kind) for kind in get_args(union)}
        return core_schema.tagged_union_schema(kinds, self._pick)

    def _tag(self, kind: type[Settings]) -> str:
        names = get_args(kind.model_fields[self.key].annotation)
        return OWN if issubclass(kind, OwnCode) else str(names[0])

    def _pick(self, value: Any) -> str:
        name = value.get(self.key) if isinstance(value, dict) else getattr(value, self.key, value)
        return OWN if is_reference(name) else str(name)


def _loss_kind(value: Any) -> str:
    return OWN if is_reference(value) or isinstance(value, dict | Named) else BUILT_IN


# A model's loss is `Annotated[Annotated[Literal[…], BuiltIn] | OwnLoss, EitherLoss]`.
BuiltIn, EitherLoss = Tag(BUILT_IN), Discriminator(_loss_kind)
OwnLoss = Annotated[Named, Tag(OWN)]


def with_each(value: Any, change: Callable[[OwnCode], OwnCode]) -> Any:
    """Settings, or a dict or tuple of them, with each piece of the user's code changed."""
    if isinstance(value, dict):
        return {name: with_each(item, change) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(with_each(item, change) for item in value)
    if isinstance(value, Settings):
        value = value.model_copy(update=with_each(dict(value), change))
    return change(value) if isinstance(value, OwnCode) else value


def each_in(value: Any) -> Iterator[OwnCode]:
    found: list[OwnCode] = []

    def note(own: OwnCode) -> OwnCode:
        found.append(own)
        return own

    with_each(value, note)
    return iter(found)
