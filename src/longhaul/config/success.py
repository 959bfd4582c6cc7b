"""Settings of success checks: the conditions that a stage's result must meet."""

import ast
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, create_model, model_validator

from longhaul import registry
from longhaul.config.limits import MOST_EXPRESSION_CHARACTERS
from longhaul.config.resources import Lines, Text
from longhaul.fetch.settings import Sha256
from longhaul.models.spec import ModelSpec
from longhaul.schema import Effect, Settings, key_settings

KINDS = ("exists", "sha256", "metric", "python", "sh")
# Keys that are valid only with these kinds of condition.
VALID_ONLY_WITH = {
    "file": ("sha256", "metric"),
    "min": ("metric",),
    "max": ("metric",),
    "code": ("sh",),
}


def _check_expression(text: str) -> str:
    if len(text) > MOST_EXPRESSION_CHARACTERS:
        raise ValueError(
            f"is over {MOST_EXPRESSION_CHARACTERS:,} characters. Make it a script, run by sh"
        )
    try:
        ast.parse(text, mode="eval")
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise ValueError(f"is not a Python expression ({cause}). Correct it") from None
    except (RecursionError, MemoryError):
        raise ValueError("is nested too deeply. Simplify it") from None
    return text


def _check_within(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in path.split("/"):
        raise ValueError(f"leaves the stage's folder, with {path}. Give a path within that")
    return path


Within = Annotated[Text, AfterValidator(_check_within)]


class Condition(Settings):
    exists: Within | None = None
    sha256: Sha256 | None = None
    metric: Text | None = None
    python: Annotated[Text, AfterValidator(_check_expression)] | None = None
    sh: Text | None = None
    file: Within | None = None
    min: float | None = None
    max: float | None = None
    code: Annotated[Lines, Effect.NONE] = ()  # the files enter the key by their content

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"needs exactly one of {', '.join(KINDS)}. Give each an item")
        for key, kinds in VALID_ONLY_WITH.items():
            if getattr(self, key) not in (None, ()) and self.kind not in kinds:
                raise ValueError(f"has {key}, which goes only with {' or '.join(kinds)}. Remove it")
        if self.metric and self.min is None and self.max is None:
            raise ValueError("has a metric and no bound. Add min or max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("has a min above its max, which nothing can meet. Swap them")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    def __str__(self) -> str:
        """As the config has it, on one line."""
        given = {key: key_settings(getattr(self, key)) for key in (self.kind, "file", "min", "max")}
        text = ", ".join(f"{key}: {value}" for key, value in given.items() if value is not None)
        return " ".join(text.split())


def _check_items(given: Any) -> Any:
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, str):
            raise ValueError(f"has `{item}`, of no kind. Put `python:` or `sh:` before it")
    return [given] if given and isinstance(given, dict) else given


# Conditions are checked by a task of their own, so they are in no other task's key.
Conditions = Annotated[tuple[Condition, ...], BeforeValidator(_check_items), Effect.NONE]


class FileSuccess(Settings):
    download: Conditions = ()
    decompress: Conditions = ()

    @model_validator(mode="before")
    @classmethod
    def _a_list_means_download(cls, given: Any) -> Any:
        return {"download": given} if isinstance(given, list) else given


@cache
def _with_stages(base: type[Settings], names: tuple[str, ...]) -> Any:
    fields: dict[str, Any] = dict.fromkeys(names, (Conditions, ()))
    return create_model(base.__name__, __base__=base, **fields)


def _stage_names(specs: Iterable[ModelSpec]) -> tuple[str, ...]:
    return tuple(stage.name for spec in specs for stage in spec.stages)


if TYPE_CHECKING:
    _OfModelStages = Settings
else:
    _OfModelStages = _with_stages(Settings, _stage_names(registry.built_in_models().values()))


class DatasetSuccess(_OfModelStages):
    """It also has a field for each stage that a model brings."""

    prepare: Conditions = ()
    shard: Conditions = ()
    export: Conditions = ()
    infer: Conditions = ()  # if it is listed in an experiment's `infer.datasets`

    @model_validator(mode="before")
    @classmethod
    def _stage_is_named(cls, given: Any) -> Any:
        if isinstance(given, list):
            stages = ", ".join(cls.model_fields)
            raise ValueError(f"does not say which stage it is for. Put it under one of {stages}")
        return given


def with_plugin_stages(given: Any) -> Any:
    """Validates a `DatasetSuccess` that names a stage which is not built in."""
    if isinstance(given, dict) and given.keys() - DatasetSuccess.model_fields.keys():
        names = _stage_names(registry.plugins().models.values())
        return _with_stages(DatasetSuccess, names).model_validate(given)
    return given


class ExperimentSuccess(Settings):
    train: Conditions = ()
    infer: Conditions = ()

    @model_validator(mode="before")
    @classmethod
    def _a_list_means_infer(cls, given: Any) -> Any:
        return {"infer": given} if isinstance(given, list) else given
