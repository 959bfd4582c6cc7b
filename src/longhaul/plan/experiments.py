"""The tasks of one experiment."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul import registry
from longhaul.config.inference_datasets import with_inherited_settings
from longhaul.config.placeholders import OF_INFERENCE, OF_TRAINING, SHARDS
from longhaul.config.preflight import ModelUsage
from longhaul.config.run_references import with_stages_of
from longhaul.config.settings import ExperimentSettings
from longhaul.models.settings import MEASURED, ModelSettings
from longhaul.plan.datasets import DatasetTasks, ExperimentSteps
from longhaul.plan.in_place import plan_in_place
from longhaul.plan.joining import plan_join
from longhaul.plan.runs import Named
from longhaul.plan.sources import plan_file
from longhaul.plan.success import with_success_check
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import key_settings
from longhaul.stage import AUGMENTED
from longhaul.store.code import Code
from longhaul.training.settings import FREE_IN_A_JOB, TrainSettings
from longhaul.usercode.keying import TaskCode

# Inference results go to a subfolder of the experiment's results: this one for its first training
# set, and the dataset's name for any other.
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
        own, settings, (model, train, code) = self._first_dataset, self.settings, self._keyed
        is_augmented = any(step.is_augmentation for step in settings.while_loading)
        task = Task(
            "train",
            self.name,
            key_settings({"model": model, "train": train}),
            {"samples": self._samples, **self._initial_weights()},
            # The model's file carries the geometry, but its weights do not depend on it.
            layout=key_settings({"geometry": own.settings.geometry}),
            options=self._options(own)
            | {"dataset": "+".join(settings.datasets)}
            | settings.train.model_dump(include=FREE_IN_A_JOB),
            resources=settings.resources,
            check=self._check,
            publish_to=(self.results, OWN),
            code=code,
            scope=AUGMENTED if is_augmented else model.version_scope("train"),
        )
        return with_success_check(
            task, settings.success.train, f"experiments.{self.name}.success.train"
        )

    @property
    def places(self) -> list[str]:
        """The subfolder of each inference."""
        # A purely synthetic training set may have no measured samples to infer on.
        own = (
            p
            for p, data in self._trained_on.items()
            if data.settings.fields or not data.settings.generator
        )
        return [*own, *dict.fromkeys(self.settings.infer.datasets)]

    def infer(self, subfolder: str) -> Task:
        if subfolder not in self._inferences:
            self._inferences[subfolder] = self._plan_inference(subfolder)
        return self._inferences[subfolder]

    def named(self, placeholder: str) -> Named | None:
        """What a placeholder in a command stands for, if it names the model or its dataset."""
        kind, _, subfolder = placeholder.partition(".")
        if kind in OF_TRAINING:
            return Named(self.train, {"file": OF_TRAINING[kind]})
        if kind in OF_INFERENCE:
            return Named(self.infer(subfolder or OWN), {"file": OF_INFERENCE[kind]})
        if kind == SHARDS:
            return Named(self._samples, {})
        return self._first_dataset.shared.named(placeholder)

    def inference_dataset(self, name: str) -> DatasetTasks:
        """An inference dataset, with the settings that it inherits from the training set."""
        scan, recipe = self.datasets[name], self._first_dataset.whole_recipe
        settings = with_stages_of(self._first_dataset.settings, name, scan.settings)
        return replace(
            scan, settings=with_inherited_settings(name, settings, recipe, self.settings.model)
        )

    def _initial_weights(self) -> dict[str, Task | LocalFile]:
        train, label = self.settings.train, f"experiments.{self.name}.train.init_from"
        if train.parent:
            return {"init_from": self.experiments[train.parent].train}
        if train.init_from:
            return {"init_from": plan_file(label, train.init_from, self._first_dataset.digests)}
        return {}

    def _plan_inference(self, subfolder: str) -> Task:
        inputs: dict[str, Task | LocalFile]
        name = self.name if subfolder == OWN else f"{self.name}.{subfolder}"
        # The warnings depend on the training's geometry, which is not in the model's identity.
        geometries = (
            {}
            if subfolder == OWN
            else {"geometry_in_training": self._first_dataset.settings.geometry}
        )
        data = self._trained_on.get(subfolder) or self._inference_dataset(subfolder)
        # An inference dataset with no steps inherits those of the training set.
        has_steps = subfolder in self._trained_on or self.datasets[subfolder].settings.prepare
        steps = (data if has_steps else self._first_dataset).whole_recipe.prepare
        measured_steps = self.settings.model.measured_steps(steps)
        (model, train, code), infer, in_place = self._keyed, self.settings.infer, None
        if subfolder in self._trained_on and not data.settings.generator:
            shared = data.shared
            inputs = {"samples": shared.shard, **shared.step_inputs}
        else:
            if subfolder in self._trained_on:
                data = self._measured_part(data)
            # `train.metrics` go through the data loader.
            if model.infers_in_place(infer) and not train.metrics:
                in_place = plan_in_place(data, measured_steps)
            inputs, shared = in_place.inputs if in_place else {"samples": data.prepare}, data
        needs_measured = measured_steps is not None and not in_place
        if needs_measured and (measured := data.as_measured(measured_steps or ())):
            inputs[MEASURED] = measured
        inputs |= shared.scoring_tasks
        with_figures = (step for step in shared.settings.stage_steps if step.FIGURE)
        options: dict[str, Any] = {
            "batch_size": self.settings.infer.batch_size,
            "figures": {step.ROLE: step.FIGURE for step in with_figures if step.ROLE in inputs},
            "hooks": [spec.name for spec in registry.models_for(data.whole_recipe.prepare)],
        }
        options |= in_place.options if in_place else {}
        if train.metrics:
            options["scoring"] = key_settings(train)
        # Otherwise the batch size changes only rounding, and is in no key.
        is_batch_keyed = model.scores_by_batch and infer.batch_size != type(infer)().batch_size
        task = Task(
            "infer",
            name,
            key_settings(
                {"infer": infer, "geometry": data.settings.geometry}
                | {"batch_size": infer.batch_size if is_batch_keyed else None}
                | geometries
            )
            | (in_place.settings if in_place else {}),
            inputs | {"model": self.train},
            options=self._options(data) | options,
            resources=self.settings.resources,
            check=data.check,
            publish_to=(self.results, subfolder),
            code=code,
            scope=model.version_scope("infer"),
        )
        if subfolder not in self._trained_on:
            return data.with_success_check(task, "infer")
        return with_success_check(
            task, self.settings.success.infer, f"experiments.{self.name}.success.infer"
        )

    @cached_property
    def _keyed(self) -> tuple[ModelSettings, TrainSettings, tuple[Code, ...]]:
        """The settings with the digests of the user's code, and all such code that a job runs."""
        code = TaskCode(f"experiments.{self.name}")
        settings = self.settings
        model, _, train = code.keyed((settings.model, settings.while_loading, settings.train))
        for copy in code.copies:
            model.check_code(copy.paths, train)
        return model, train, code.copies

    @cached_property
    def _trained_on(self) -> dict[str, DatasetTasks]:
        """The training sets, by the subfolder of their inference results."""
        settings, usage = self.settings, self._usage(training=True)
        added = ExperimentSteps(self.name, settings.prepare, settings.while_loading)
        return {
            name if number else OWN: replace(self.datasets[name], usage=usage, added=added)
            for number, name in enumerate(settings.datasets)
        }

    @property
    def _first_dataset(self) -> DatasetTasks:
        return self._trained_on[OWN]

    @cached_property
    def _samples(self) -> Task:
        """The shards that it trains on."""
        datasets = [each.shared for each in self._trained_on.values()]
        return plan_join(self.name, self.settings, datasets) if datasets[1:] else datasets[0].shard

    def _check(self) -> None:
        for each in self._trained_on.values():
            each.check()

    def _inference_dataset(self, name: str) -> DatasetTasks:
        return replace(
            self.inference_dataset(name), usage=self._usage(training=False)
        ).for_inference()

    def _measured_part(self, data: DatasetTasks) -> DatasetTasks:
        """The measured samples of a dataset whose training samples were all synthetic."""
        steps = tuple(step for step in data.whole_recipe.prepare if not step.is_augmentation)
        settings = data.settings.model_copy(update={"prepare": steps})
        usage = self._usage(training=False)
        return replace(
            data, settings=settings, usage=usage, added=ExperimentSteps()
        ).for_inference()

    @property
    def step_inputs(self) -> list[Task]:
        """The tasks of models' stages that its training samples are made from."""
        datasets = self._trained_on.values()
        return [task for data in datasets for task in data.shared.step_inputs.values()]

    def _usage(self, *, training: bool) -> ModelUsage:
        return ModelUsage(
            experiment=self.name,
            model=self.settings.model,
            training=training,
            infer=self.settings.infer,
        )

    def _options(self, data: DatasetTasks) -> dict[str, Any]:
        usage = data.usage and data.usage.model_copy(update={"model": self._keyed[0]})
        return {
            "experiment": self.name,
            "dataset": data.name,
            "listed_in": data.listed_in,
            "usage": usage and usage.model_dump(mode="json"),
            "device": self.settings.train.device,
            "gpus": self.settings.resources.gpus,
        }
