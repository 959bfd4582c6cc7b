"""The tasks of one experiment."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul.config.further import completed
from longhaul.config.settings import ExperimentSettings
from longhaul.config.survey import Use
from longhaul.models.ptychonn.steps import RECONSTRUCTION, REFERENCE
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.task import Task
from longhaul.schema import decisive

# The place of an experiment's own results in its folder; a further dataset's place is its name.
OWN = "."


@dataclass(frozen=True)
class ExperimentTasks:
    name: str
    settings: ExperimentSettings
    datasets: dict[str, DatasetTasks]
    results: Path

    @cached_property
    def train(self) -> Task:
        own, settings = self._own, self.settings
        return Task(
            "train",
            self.name,
            decisive({"model": settings.model, "train": settings.train}),
            {"samples": own.shard},
            # The model's file carries the geometry, but its weights do not depend on it.
            layout=decisive({"geometry": own.settings.geometry}),
            options=self._options(own) | {"checkpoint_every_s": settings.train.checkpoint_every_s},
            resources=settings.resources,
            check=own.check,
            shown_in=(self.results, OWN),
        )

    @property
    def places(self) -> list[str]:
        return [OWN, *dict.fromkeys(self.settings.infer.datasets)]

    def infer(self, place: str) -> Task:
        if place == OWN:
            name, data = self.name, self._own
            inputs = {"samples": data.shard}
            if data.reference and (labels := data.prepare.inputs.get(RECONSTRUCTION)):
                assert isinstance(labels, Task)
                inputs[RECONSTRUCTION] = labels
        else:
            name, data = f"{self.name}.{place}", self._further(place)
            inputs = {"samples": data.prepare}
        if data.reference:
            inputs[REFERENCE] = data.reference
        geometries = {"geometry": data.settings.geometry}
        if place != OWN:
            geometries["geometry_in_training"] = self._own.settings.geometry
        return Task(
            "infer",
            name,
            decisive({"infer": self.settings.infer} | geometries),
            inputs | {"model": self.train},
            options=self._options(data) | {"batch_size": self.settings.infer.batch_size},
            resources=self.settings.resources,
            check=data.check,
            shown_in=(self.results, place),
        )

    @cached_property
    def _own(self) -> DatasetTasks:
        return replace(self.datasets[self.settings.dataset], use=self._use(training=True))

    def _further(self, name: str) -> DatasetTasks:
        scan = self.datasets[name]
        settings = completed(name, scan.settings, self._own.settings)
        return replace(scan, settings=settings, use=self._use(training=False)).for_inference()

    def _use(self, *, training: bool) -> Use:
        return Use(
            experiment=self.name,
            model=self.settings.model,
            training=training,
            stitch_px=self.settings.infer.stitch_px,
        )

    def _options(self, data: DatasetTasks) -> dict[str, Any]:
        return {
            "experiment": self.name,
            "dataset": data.name,
            "use": data.use and data.use.model_dump(mode="json"),
            "device": self.settings.train.device,
            "gpus": self.settings.resources.gpus,
        }
