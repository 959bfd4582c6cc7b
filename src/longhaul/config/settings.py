"""The whole config, as typed settings."""

from collections import Counter
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
    model_validator,
)

from longhaul.config.dataset import DatasetSettings, SampleSteps
from longhaul.config.models import ModelChoice
from longhaul.config.points import SweepMember
from longhaul.config.resources import Lines, Resources, SiteResources
from longhaul.config.run import CommandExperiment, RunStages
from longhaul.config.success import ExperimentSuccess
from longhaul.schema import Effect, Name, Settings
from longhaul.training.settings import TrainSettings

Folder = Annotated[str, StringConstraints(min_length=1), Effect.NONE]


def _each_once(names: tuple[str, ...]) -> tuple[str, ...]:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"has {twice[0]} twice. Remove one")
    return names


# Messages leave tags in angle brackets out of a key's path.
OneOrSeveral = Annotated[
    Annotated[Name, Tag("<one>")]
    | Annotated[tuple[Name, ...], Field(min_length=1), AfterValidator(_each_once), Tag("<list>")],
    Discriminator(lambda given: "<list>" if isinstance(given, list | tuple) else "<one>"),
]


class ExperimentSettings(ModelChoice, SweepMember):
    dataset: OneOrSeveral
    # Both run after the dataset's steps. The result of `prepare` is stored; the other is not.
    prepare: SampleSteps = ()
    while_loading: SampleSteps = ()
    train: TrainSettings = TrainSettings()
    resources: Resources = Resources()
    run: RunStages = ()
    success: Annotated[ExperimentSuccess, Effect.NONE] = ExperimentSuccess()

    @property
    def datasets(self) -> tuple[str, ...]:
        """The datasets that it trains on."""
        return (self.dataset,) if isinstance(self.dataset, str) else self.dataset

    @model_validator(mode="after")
    def _device_fits_resources(self) -> Self:
        if self.resources.gpus and self.train.device == "cpu":
            raise ValueError("has resources.gpus, and also train.device: cpu. Remove one")
        return self


def _validate_experiment(given: Any) -> ExperimentSettings | CommandExperiment:
    """Choose the class here, since a union would report the errors of both classes."""
    if isinstance(given, ExperimentSettings | CommandExperiment):
        return given
    of_a_model = ExperimentSettings.model_fields.keys() - CommandExperiment.model_fields.keys()
    is_commands = isinstance(given, dict) and "run" in given and not of_a_model & given.keys()
    return (CommandExperiment if is_commands else ExperimentSettings).model_validate(given)


AnyExperiment = Annotated[
    ExperimentSettings | CommandExperiment, BeforeValidator(_validate_experiment)
]


class Config(Settings):
    store: Folder = "store"
    results: Folder = "results"
    resources: SiteResources = SiteResources()
    # The parameters and variables whose values the report may show; and `command`, for commands.
    public: Annotated[Lines, Effect.NONE] = ()
    datasets: dict[Name, DatasetSettings] = Field(default_factory=dict)
    experiments: dict[Name, AnyExperiment] = Field(default_factory=dict)

    @property
    def with_models(self) -> dict[str, ExperimentSettings]:
        return {k: v for k, v in self.experiments.items() if isinstance(v, ExperimentSettings)}

    @property
    def sweeps(self) -> dict[str, list[str]]:
        """The names of the experiments that each matrix expands to."""
        points: dict[str, list[str]] = {}
        for name, experiment in self.experiments.items():
            if experiment.matrix:
                points.setdefault(experiment.matrix.sweep, []).append(name)
        return points
