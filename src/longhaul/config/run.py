"""Settings of users' shell stages."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from longhaul.config.limits import MOST_STAGES
from longhaul.config.placeholders import CODE, named_in
from longhaul.config.points import SweepMember
from longhaul.config.resources import Lines, Resources
from longhaul.config.success import Conditions
from longhaul.fetch.git import Repository
from longhaul.schema import Effect, Name, Settings


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict) or value is None:
        raise ValueError("must be a value. Put one that starts with { in quotes")
    return str(value)


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is no name for a variable. Use letters, digits and _")
    return name


def _check_items(given: Any) -> Any:
    items = given if isinstance(given, list) else [given]
    if any(item and isinstance(item, dict) for item in items):
        raise ValueError("was not read as text, for a leading { or a `: `. Put it in quotes")
    return _as_text(given) if given else given


Variable = Annotated[str, AfterValidator(_check_variable)]
Variables = Annotated[
    tuple[Variable, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class RunStage(Settings):
    name: Annotated[Name, Effect.NONE]
    command: Annotated[Lines, Field(min_length=1), BeforeValidator(_check_items)]
    params: dict[Name, Annotated[str | tuple[str, ...], BeforeValidator(_as_text)]] = Field(
        default_factory=dict
    )
    env: dict[Variable, Annotated[str, BeforeValidator(_as_text)]] = Field(default_factory=dict)
    # Environment variables that are left out of the key, and masked in the log.
    secrets: Annotated[Variables, Effect.NONE] = ()
    # Other variables, and files or folders by their full paths, that are left out of the key.
    untracked: Annotated[Lines, Effect.NONE] = ()
    # `code` and `git` enter the key by their content, not by these settings.
    code: Annotated[Lines, Effect.NONE] = ()
    git: Annotated[Repository | None, Effect.NONE] = None
    save_s: Annotated[PositiveFloat, Effect.NONE] = 30.0  # time allowed to save, once told to stop
    resources: Annotated[Resources, Effect.NONE] = Resources()
    success: Conditions = ()

    @model_validator(mode="after")
    def _code_is_used(self) -> Self:
        if (self.code or self.git) and CODE not in self.placeholders:
            raise ValueError(
                "has code that its command never names. The command starts in an empty folder, so "
                f"write {{{CODE}}}/ before the path of each of those files"
            )
        return self

    @property
    def placeholders(self) -> list[str]:
        return named_in([*self.command, *self.env.values()])


def _check_names(stages: tuple[RunStage, ...]) -> tuple[RunStage, ...]:
    names = [stage.name for stage in stages]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"has two stages named {twice[0]}. Rename one")
    return stages


def _check_shape(given: Any) -> Any:
    if given and not (isinstance(given, list | tuple) and str not in map(type, given)):
        raise ValueError("must be a list of stages, as in [{name: count, command: wc -l …}]")
    if given and len(given) > MOST_STAGES:
        raise ValueError(
            f"has {len(given):,} stages. Keep it to {MOST_STAGES}: one stage may have many commands"
        )
    return given


RunStages = Annotated[
    tuple[RunStage, ...], BeforeValidator(_check_shape), AfterValidator(_check_names)
]


class CommandExperiment(SweepMember):
    """An experiment that has shell stages and no model."""

    dataset: Name | None = None
    run: Annotated[RunStages, Field(min_length=1)]
    resources: Resources = Resources()  # for each stage, unless it says otherwise
    success: Conditions = ()  # of its last stage

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.dataset,) if self.dataset else ()
