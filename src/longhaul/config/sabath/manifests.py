"""Reading SABATH's JSON manifests of datasets and models."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from longhaul.config.limits import TOO_DEEP, read_bounded, require_within_limits
from longhaul.config.messages import dotted, explain
from longhaul.errors import LonghaulError
from longhaul.fetch.settings import ALGORITHMS, Source
from longhaul.schema import Settings

ARCHIVE, LIST = "archive", "file_list"
# The label for commands that have none in the manifest.
ONLY_LABEL = "run"

Text = Annotated[str, StringConstraints(pattern=r"\S")]


class _Lenient(Settings):
    """Allows unknown keys, as SABATH does."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    # Purely descriptive keys, which are ignored without a warning.
    DESCRIPTIVE: ClassVar[set[str]] = {"abstract", "description", "homepage", "references"}

    def ignored(self) -> Iterator[str]:
        yield from (key for key in self.model_extra or () if key not in self.DESCRIPTIVE)


class Fragment(_Lenient):
    id: Text = "main"
    url: Text
    type: str = "file"
    size: NonNegativeInt | None = None
    limit: PositiveInt | None = None
    checksum: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_a_source(self) -> Self:
        try:
            Source.model_validate({"url": self.url} | self.pins)
        except ValidationError as error:
            location, problem = explain(error, Source)
            raise ValueError(f"is at fault: its {location[0]} {problem}".rstrip(".")) from None
        if self.checksum and not self.pins:
            raise ValueError(f"has no checksum that can be checked. Give {', '.join(ALGORITHMS)}")
        return self

    @property
    def kind(self) -> str:
        return self.type.strip().lower()

    @property
    def pins(self) -> dict[str, str]:
        given = {_algorithm(name): digits for name, digits in self.checksum.items()}
        return {name: digits for name, digits in given.items() if name in ALGORITHMS}

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"checksum.{n}" for n in self.checksum if _algorithm(n) not in ALGORITHMS)
        if self.limit and self.kind != LIST:
            yield "limit"


class DatasetManifest(_Lenient):
    name: Text
    fragments: Annotated[tuple[Fragment, ...], Field(min_length=1)]

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"{each.id}.{key}" for each in self.fragments for key in each.ignored())


class Repository(_Lenient):
    origin: Text
    branch: Text | None = None
    tag: Text | None = None
    commit: Text | None = None


def _commands(given: Any) -> Any:
    """Flatten a string, or a list of strings or of {name, command}, to a list of commands."""
    if isinstance(given, dict) and "command" in given:
        return _commands(given["command"])
    if not isinstance(given, list):
        return [given]
    return [command for item in given for command in _commands(item)]


def _labelled(given: Any) -> Any:
    return {ONLY_LABEL: given} if isinstance(given, list | str) else given


def _conditions(given: Any) -> Any:
    """Both {"sh": "COMMAND"} and "sh: COMMAND"."""
    conditions = []
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, str):
            kind, _, text = item.partition(":")
            item = {kind.strip(): text.strip()}
        if not isinstance(item, dict) or not item or item.keys() - {"python", "sh"}:
            raise ValueError("has a condition that is neither python: nor sh:. Correct it")
        conditions += [{kind: text} for kind, text in item.items()]
    return conditions


Commands = Annotated[tuple[Text, ...], Field(min_length=1), BeforeValidator(_commands)]


class ModelManifest(_Lenient):
    name: Text
    run: Annotated[dict[str, Commands], Field(min_length=1), BeforeValidator(_labelled)]
    git: Annotated[
        Repository | None, BeforeValidator(lambda v: {"origin": v} if isinstance(v, str) else v)
    ] = None
    env_vars: dict[str, str] = Field(default_factory=dict)
    success: Annotated[tuple[dict[str, Text], ...], BeforeValidator(_conditions)] = ()

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"git.{key}" for key in (self.git.ignored() if self.git else ()))


Manifest = TypeVar("Manifest", DatasetManifest, ModelManifest)


def read_manifest(file: str, kind: type[Manifest], named_by: str) -> Manifest:
    path = Path(file).expanduser()
    try:
        if path.is_fifo():
            raise LonghaulError(f"{named_by} names {file}, which is a pipe. Save it as a file.")
        values = json.loads(read_bounded(path), object_pairs_hook=_each_key_once)
    except OSError as error:
        raise LonghaulError(
            f"{named_by} names {file}, which cannot be read ({error.strerror}). Correct the path; "
            f"a relative one starts in {Path.cwd()}."
        ) from None
    except json.JSONDecodeError as error:
        raise LonghaulError(
            f"{file}, line {error.lineno}: {error.msg}. Correct the JSON there."
        ) from None
    except UnicodeError:
        raise LonghaulError(f"{file} is not JSON. Save it as UTF-8 text.") from None
    except ValueError as error:
        raise LonghaulError(f"{file}: {error}") from None
    except RecursionError:
        raise LonghaulError(f"{file} {TOO_DEEP}.") from None
    require_within_limits(file, values)
    what, sign = ("dataset", "fragments") if kind is DatasetManifest else ("model", "run")
    if not isinstance(values, dict) or sign not in values:
        raise LonghaulError(
            f"{named_by} names {file}, which has no {sign}. Name a {what}'s manifest."
        )
    try:
        return kind.model_validate({"name": Path(file).stem} | values)
    except ValidationError as error:
        location, problem = explain(error, kind)
        raise LonghaulError(f"{file}: {dotted(location)} {problem}") from None


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{twice[0]} is given twice, and the first would be lost. Keep one.")
    return {key: value for key, value in pairs if value is not None}


def _algorithm(name: str) -> str:
    return name.lower().replace("-", "")
