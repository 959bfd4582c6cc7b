"""The tasks of one experiment."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul.config.further import completed
from longhaul.config.models import AnyModel
from longhaul.config.placeholders import OF_INFERENCE, OF_TRAINING, SHARDS
from longhaul.config.run_references import with_stages_of
from longhaul.config.settings import ExperimentSettings
from longhaul.config.survey import Use
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.models.ptychonn.steps import MEASURED, RECONSTRUCTION, REFERENCE
from longhaul.own.keying import TaskCode
from longhaul.plan.datasets import DatasetTasks, Variant
from longhaul.plan.joining import plan_join
from longhaul.plan.runs import Named
from longhaul.plan.sources import plan_file
from longhaul.plan.success import gated
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import decisive
from longhaul.store.code import Code
from longhaul.training.settings import FREE_IN_A_JOB

# The place of an experiment's results on its first dataset; any other dataset's place is its name.
OWN = "."


@dataclass(frozen=True)
class ExperimentTasks:
    name: str
    settings: ExperimentSettings
    datasets: dict[str, DatasetTasks]
    experiments: dict[str, "ExperimentTasks"] = field(repr=False)
    results: Path
    _inferences: dict[str, Task] = field(default_factory=dict, init=False)

    @cached_property
    def train(self) -> Task:
        own, settings, (model, code) = self._own, self.settings, self._model
        task = Task(
            "train",
            self.name,
            decisive({"model": model, "train": settings.train}),
            {"samples": self._samples, **self._first_weights()},
            # The model's file carries the geometry, but its weights do not depend on it.
            layout=decisive({"geometry": own.settings.geometry}),
            options=self._options(own)
            | {"dataset": "+".join(settings.datasets)}
            | settings.train.model_dump(include=FREE_IN_A_JOB),
            resources=settings.resources,
            check=self._check,
            shown_in=(self.results, OWN),
            code=code,
            scope=model.name,
        )
        return gated(task, settings.success.train, f"experiments.{self.name}.success.train")

    @property
    def places(self) -> list[str]:
        # A model that learns from a probe alone may have no scan of its own.
        own = (
            p
            for p, data in self._trained_on.items()
            if data.settings.fields or not data.settings.from_probe
        )
        return [*own, *dict.fromkeys(self.settings.infer.datasets)]

    def infer(self, place: str) -> Task:
        if place not in self._inferences:
            self._inferences[place] = self._plan_inference(place)
        return self._inferences[place]

    def named(self, placeholder: str) -> Named | None:
        """What a placeholder in a command stands for, if it is of the model or its dataset."""
        kind, _, place = placeholder.partition(".")
        if kind in OF_TRAINING:
            return Named(self.train, {"file": OF_TRAINING[kind]})
        if kind in OF_INFERENCE:
            return Named(self.infer(place or OWN), {"file": OF_INFERENCE[kind]})
        if kind == SHARDS:
            return Named(self._samples, {})
        return self._own.shared.named(placeholder)

    def completed(self, name: str) -> DatasetTasks:
        """A further dataset, read as this experiment's own is where it does not say otherwise."""
        scan, recipe = self.datasets[name], self._own.whole_recipe
        settings = with_stages_of(self._own.settings, name, scan.settings)
        return replace(scan, settings=completed(name, settings, recipe, self.settings.model))

    def _first_weights(self) -> dict[str, Task | LocalFile]:
        train, label = self.settings.train, f"experiments.{self.name}.train.init_from"
        if train.parent:
            return {"init_from": self.experiments[train.parent].train}
        if train.init_from:
            return {"init_from": plan_file(label, train.init_from, self._own.digests)}
        return {}

    def _plan_inference(self, place: str) -> Task:
        inputs: dict[str, Task | LocalFile]
        name = self.name if place == OWN else f"{self.name}.{place}"
        # The warnings depend on it, and the model's identity leaves it out.
        geometries = {} if place == OWN else {"geometry_in_training": self._own.settings.geometry}
        data = self._trained_on.get(place) or self._further(place)
        # A further scan that has no steps of its own takes the training's.
        has_steps = place in self._trained_on or self.datasets[place].settings.prepare
        measured_steps = (data if has_steps else self._own).whole_recipe.measured_steps
        if place in self._trained_on and not data.settings.from_probe:
            shared = data.shared
            inputs = {"samples": shared.shard}
            if labels := shared.labels_from:
                inputs[RECONSTRUCTION] = labels
        else:
            if place in self._trained_on:
                data = self._as_unseen(data)
            inputs, shared = {"samples": data.prepare}, data
        if isinstance(self.settings.model, PtychoNNSettings) and (
            measured := data.as_measured(measured_steps)
        ):
            inputs[MEASURED] = measured
        if shared.reference:
            inputs[REFERENCE] = shared.reference
        task = Task(
            "infer",
            name,
            decisive(
                {"infer": self.settings.infer, "geometry": data.settings.geometry} | geometries
            ),
            inputs | {"model": self.train},
            options=self._options(data) | {"batch_size": self.settings.infer.batch_size},
            resources=self.settings.resources,
            check=data.check,
            shown_in=(self.results, place),
            code=self._model[1],
            scope=self.settings.model.name,
        )
        if place not in self._trained_on:
            return data.gated(task, "infer")
        return gated(task, self.settings.success.infer, f"experiments.{self.name}.success.infer")

    @cached_property
    def _model(self) -> tuple[AnyModel, tuple[Code, ...]]:
        """With the digests of the user's code; and all of that code that runs beside it."""
        code = TaskCode(f"experiments.{self.name}")
        model, _ = code.keyed((self.settings.model, self.settings.while_loading))
        return model, code.copies

    @cached_property
    def _trained_on(self) -> dict[str, DatasetTasks]:
        """By place."""
        settings, use = self.settings, self._use(training=True)
        variant = Variant(self.name, settings.prepare, settings.while_loading)
        return {
            name if number else OWN: replace(self.datasets[name], use=use, variant=variant)
            for number, name in enumerate(settings.datasets)
        }

    @property
    def _own(self) -> DatasetTasks:
        return self._trained_on[OWN]

    @cached_property
    def _samples(self) -> Task:
        """The shards that it trains on."""
        datasets = [each.shared for each in self._trained_on.values()]
        return plan_join(self.name, self.settings, datasets) if datasets[1:] else datasets[0].shard

    def _check(self) -> None:
        for each in self._trained_on.values():
            each.check()

    def _further(self, name: str) -> DatasetTasks:
        return replace(self.completed(name), use=self._use(training=False)).for_inference()

    def _as_unseen(self, data: DatasetTasks) -> DatasetTasks:
        """The scan of a dataset that gave only its probe to the training."""
        settings = data.settings.model_copy(update={"prepare": data.whole_recipe.prepare})
        use = self._use(training=False)
        return replace(data, settings=settings, use=use, variant=Variant()).for_inference()

    @property
    def labels(self) -> list[Task]:
        """The reconstructions that it learns from."""
        return [task for data in self._trained_on.values() if (task := data.shared.labels_from)]

    def _use(self, *, training: bool) -> Use:
        return Use(
            experiment=self.name,
            model=self.settings.model,
            training=training,
            infer=self.settings.infer,
        )

    def _options(self, data: DatasetTasks) -> dict[str, Any]:
        use = data.use and data.use.model_copy(update={"model": self._model[0]})
        return {
            "experiment": self.name,
            "dataset": data.name,
            "listed_in": data.listed_in,
            "use": use and use.model_dump(mode="json"),
            "device": self.settings.train.device,
            "gpus": self.settings.resources.gpus,
        }
