"""The whole config, as typed settings."""

from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from longhaul.config.dataset import DatasetSettings, SampleStep
from longhaul.config.models import ModelChoice
from longhaul.config.resources import Resources, SiteResources
from longhaul.schema import Effect, Name, Settings
from longhaul.training.settings import TrainSettings

Folder = Annotated[str, StringConstraints(min_length=1), Effect.NONE]


class ExperimentSettings(ModelChoice):
    dataset: Name
    # After the dataset's own steps: those whose result is stored, and those whose result is not.
    prepare: tuple[SampleStep, ...] = ()
    while_loading: tuple[SampleStep, ...] = ()
    train: TrainSettings = TrainSettings()
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _device_fits_resources(self) -> Self:
        if self.resources.gpus and self.train.device == "cpu":
            raise ValueError("has resources.gpus, and also train.device: cpu. Remove one")
        return self


class Config(Settings):
    store: Folder = "store"
    results: Folder = "results"
    resources: SiteResources = SiteResources()
    datasets: dict[Name, DatasetSettings] = Field(default_factory=dict)
    experiments: dict[Name, ExperimentSettings] = Field(default_factory=dict)
