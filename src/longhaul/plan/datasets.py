"""The tasks of one dataset."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from longhaul.config.dataset import DatasetSettings, Recipe
from longhaul.config.resources import Resources
from longhaul.config.survey import Survey, Use
from longhaul.errors import LonghaulError
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.members import FILE_ROLE, Files, Member, members_in
from longhaul.models.ptychonn.steps import RECONSTRUCTION, Reconstruct
from longhaul.plan.sources import SourceTasks, plan_source
from longhaul.plan.task import LocalFile, Task
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS
from longhaul.prepare.step import FieldStep
from longhaul.schema import decisive
from longhaul.store.folders import Store

DEFAULT_GZIP_LEVEL = 4


@dataclass(frozen=True)
class DatasetTasks:
    """Each task is planned when first asked for, so a target is not held up by another's files."""

    name: str
    settings: DatasetSettings
    store: Store
    digests: Path
    use: Use | None = None

    @cached_property
    def sources(self) -> dict[str, SourceTasks]:
        return {
            file: plan_source(self.name, file, source, self.digests)
            for file, source in self.settings.files.items()
        }

    @cached_property
    def reconstruction(self) -> Task | None:
        """What the labels are cut from."""
        step = self.settings.reconstruct
        return self._reconstruct(self.name, step) if step else None

    @cached_property
    def reference(self) -> Task | None:
        """What a prediction is scored against."""
        step = self.settings.reconstruct
        return self._reconstruct(f"{self.name}.whole", step.of_whole_scan()) if step else None

    @cached_property
    def prepare(self) -> Task:
        if not self.settings.fields:
            raise LonghaulError(
                f"datasets.{self.name}.fields is missing, so its files cannot become samples. "
                "Add it, as docs/datasets.md shows."
            )
        # The reconstruct step counts through its task's identity, and only if it is used.
        steps = tuple(step for step in self.settings.prepare if not isinstance(step, Reconstruct))
        recipe = Recipe(
            fields=self.settings.fields, prepare=steps, allow_missing=self.settings.allow_missing
        )
        inputs = self._files_for(recipe)
        if self.reconstruction and any(step.tasks() for step in steps):
            inputs[RECONSTRUCTION] = self.reconstruction
        return Task(
            "prepare",
            self.name,
            decisive(recipe),
            inputs,
            layout={"samples_per_part": self.settings.samples_per_part},
            options=self._options,
            resources=Resources(threads=self.settings.workers),
            check=self.check,
        )

    @cached_property
    def shard(self) -> Task:
        shards = decisive(self.settings.shards)
        shards.setdefault("samples_per_shard", self.settings.samples_per_part)
        if shards["compression"] == "gzip":
            shards.setdefault("level", DEFAULT_GZIP_LEVEL)
        return Task(
            "shard",
            self.name,
            decisive({"split": self.settings.split}),
            {"samples": self.prepare},
            layout={"shards": shards},
            options={"dataset": self.name},
            resources=Resources(threads=self.settings.workers),
            check=self.check,
        )

    def for_inference(self) -> "DatasetTasks":
        """The dataset less what only training needs: a split, and labels for each frame."""
        steps = tuple(step for step in self.settings.prepare if not step.tasks())
        if steps != self.settings.prepare:
            steps = tuple(s for s in steps if not (isinstance(s, FieldStep) and s.field == LABELS))
        lean = self.settings.model_copy(update={"prepare": steps, "split": None})
        return replace(self, settings=lean)

    @cached_property
    def check(self) -> Callable[[], None]:
        """The survey, run once for all the tasks that ask for it."""
        return cache(
            lambda: self._survey.run(Files(self.name, dict(self._files_at_hand()), planning=True))
        )

    def _reconstruct(self, name: str, step: Reconstruct) -> Task:
        before, needed = self.settings.steps_before_reconstruct, (FRAMES, POSITIONS)
        recipe = Recipe(
            fields={name: field for name, field in self.settings.fields.items() if name in needed},
            prepare=(*(s for s in before if isinstance(s, FieldStep) and s.field in needed), step),
        )
        inputs = self._files_for(recipe)
        return Task(
            "reconstruct", name, decisive(recipe), inputs, options=self._options, check=self.check
        )

    def _files_for(self, recipe: Recipe) -> dict[str, Task | LocalFile]:
        return {FILE_ROLE + file: self.sources[file].unpacked for file in recipe.files_read()}

    @cached_property
    def _survey(self) -> Survey:
        settings = self.settings
        return Survey(
            fields=settings.fields,
            prepare=settings.prepare,
            allow_missing=settings.allow_missing,
            split=settings.split,
            use=self.use,
        )

    @property
    def _options(self) -> dict[str, Any]:
        return {"dataset": self.name, "survey": self._survey.model_dump(mode="json")}

    def _files_at_hand(self) -> Iterable[tuple[str, dict[str, Member]]]:
        for file, tasks in self.sources.items():
            source = tasks.unpacked
            if isinstance(source, LocalFile):
                yield file, {SINGLE_MEMBER: Member(source.path, source.sha256)}
                continue
            folder = self.store.folder(source.stage, source.name, source.key)
            if receipt := folder.finished():
                yield file, members_in(folder.path, receipt.outputs)
