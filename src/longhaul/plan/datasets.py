"""The tasks of one dataset."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul import registry
from longhaul.config.dataset import DatasetSettings, Recipe, ShardSettings
from longhaul.config.placeholders import FILES, SHARDS, STAGES, UNPACKED
from longhaul.config.preflight import ModelUsage, Preflight
from longhaul.config.resources import Resources
from longhaul.errors import LonghaulError
from longhaul.formats.members import FILE_ROLE, Files, Member, members_in, members_of, single_member
from longhaul.models.stage_step import StageStep, StepTask
from longhaul.plan.fields import FieldFiles
from longhaul.plan.provenance import lineage
from longhaul.plan.runs import Named, RunList
from longhaul.plan.sources import SourceTasks, name_of, plan_reference, plan_source
from longhaul.plan.success import with_success_check
from longhaul.plan.task import LocalFile, Task
from longhaul.prepare.fields import FieldSource
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS, is_scan
from longhaul.prepare.splits import RandomSplit
from longhaul.prepare.step import AddingStep, FieldStep, Step
from longhaul.schema import key_settings
from longhaul.store.folders import Store
from longhaul.usercode.keying import TaskCode

DEFAULT_GZIP_LEVEL = 4
# Version scopes of `prepare`: for a scan's frames with their positions,
SCAN = "scan"
# and for files that an earlier version may have read wrongly.
MISREAD = "misread"
SPLIT_OF_SYNTHETIC = RandomSplit(by="random", val=0.04, test=0)


@dataclass(frozen=True)
class ExperimentSteps:
    """The steps that an experiment adds to its dataset's."""

    name: str = ""
    prepare: tuple[Step, ...] = ()
    while_loading: tuple[Step, ...] = ()

    @property
    def steps(self) -> tuple[Step, ...]:
        return *self.prepare, *self.while_loading


@dataclass(frozen=True)
class DatasetTasks:
    """Tasks are planned lazily, so that one target's missing files do not block another target."""

    name: str
    settings: DatasetSettings
    store: Store
    digests: Path
    results: Path
    site_setup: tuple[str, ...] = ()
    usage: ModelUsage | None = None
    added: ExperimentSteps = field(default_factory=ExperimentSteps)
    # Each experiment copies this object. The copies share these three caches.
    # Planned sources, so that a folder is listed only once:
    planned: dict[str, SourceTasks] = field(default_factory=dict, repr=False)
    # Preflight checks that have passed:
    preflighted: set[tuple[str, ...]] = field(default_factory=set, repr=False)
    # The first copy made by an experiment that adds no steps:
    first: list["DatasetTasks"] = field(default_factory=list, repr=False)

    @property
    def shared(self) -> "DatasetTasks":
        """An earlier experiment's copy if its tasks have the same keys, to plan them once."""
        if self.added.steps or not (self.usage and self.usage.training):
            return self
        if not self.first:
            self.first.append(self)
        return self.first[0]

    @cached_property
    def sources(self) -> dict[str, SourceTasks]:
        return {file: self._source(file) for file in self.settings.files}

    def _source(self, file: str) -> SourceTasks:
        source, allowed = self.settings.files[file], self.settings.allow_missing
        if (key := repr((file, source, allowed))) not in self.planned:
            self.planned[key] = plan_source(self.name, file, source, self.digests, allowed)
        return self.planned[key]

    @cached_property
    def run(self) -> RunList:
        label, stages = f"datasets.{self.name}", self.settings.run
        return RunList(self.name, label, stages, self.named, site_setup=self.site_setup)

    @property
    def runs(self) -> dict[str, Task]:
        return self.run.tasks

    def named(self, placeholder: str) -> Named | None:
        """What a placeholder in a command stands for, if it is of this dataset."""
        kind, _, name = placeholder.partition(".")
        if kind in (FILES, UNPACKED):
            tasks, seen_as = self.sources[name], {"name": name_of(self.settings.files[name])}
            if kind == FILES:
                return Named(tasks.fetched, seen_as | {"bare": True})
            return Named(tasks.unpacked, seen_as)
        if kind == STAGES:
            return Named(self.run.task(name), {})
        return Named(self.shard, {}) if kind == SHARDS else None

    def with_success_check(self, task: Task, stage: str) -> Task:
        conditions = getattr(self.settings.success, stage, ())
        return with_success_check(task, conditions, f"datasets.{self.name}.success.{stage}")

    @property
    def all_sources(self) -> list[SourceTasks]:
        imported = self._imported
        return [SourceTasks(imported, imported)] if imported else list(self.sources.values())

    @cached_property
    def whole_recipe(self) -> Recipe:
        """The dataset's fields and steps, followed by the experiment's steps."""
        steps = (*self.settings.prepare, *self.added.steps)
        return Recipe(
            fields=self._fields,
            python=self.settings.python,
            from_shards=self.settings.from_shards,
            prepare=steps,
            allow_missing=self.settings.allow_missing,
        )

    @property
    def listed_in(self) -> dict[str, str]:
        """For error messages: the config key that lists each of the experiment's steps."""
        added = self.added
        lists = {
            f"datasets.{self.name}.prepare": self.settings.prepare,
            f"experiments.{added.name}.prepare": added.prepare,
            f"experiments.{added.name}.{WHILE_LOADING}": added.while_loading,
        }
        kinds = {name: {step.step for step in steps} for name, steps in lists.items()}
        return {
            step.step: " or ".join(name for name in kinds if step.step in kinds[name])
            for step in added.steps
        }

    @cached_property
    def step_tasks(self) -> dict[str, Task]:
        """By role, the task of each step that has its own stage."""
        tasks: dict[str, Task] = {}
        for step in self.settings.stage_steps:
            suffix = step.STAGE.results_suffix
            publish_to = (self.results / (self.name + suffix), ".") if suffix else None
            tasks[step.ROLE] = self._step_task(step, step.task(self.settings), tasks, publish_to)
        return tasks

    @property
    def step_folders(self) -> list[Path]:
        """Its folders in results/ for the stages of models, whether or not it uses them now."""
        suffixes = (stage.results_suffix for stage in registry.stages().values())
        return [self.results / (self.name + suffix) for suffix in suffixes if suffix]

    def step_task_published_in(self, folder: Path) -> Task | None:
        tasks = self.step_tasks.values()
        return next((task for task in tasks if task.publish_to == (folder, ".")), None)

    @property
    def step_inputs(self) -> dict[str, Task]:
        """Those of the `step_tasks` that a step reads."""
        return {
            role: self.step_tasks[role] for step in self.settings.prepare for role in step.tasks()
        }

    @cached_property
    def scoring_tasks(self) -> dict[str, Task]:
        """By role, the tasks that its steps ask for, to score predictions against."""
        return {
            role: self._step_task(step, wanted, self.step_inputs)
            for step in self.settings.stage_steps
            for role, wanted in step.scoring_tasks(self.settings).items()
        }

    def as_measured(self, steps: tuple[FieldStep, ...]) -> Task | None:
        """A `prepare` task with only these steps on the frames. None if the samples serve."""
        if steps == self.whole_recipe.frame_steps:
            return None
        needed = {FRAMES, POSITIONS, *(field for step in steps for field in step.reads)}
        fields = {name: each for name, each in self.settings.fields.items() if name in needed}
        update = {"fields": fields if needed == {FRAMES, POSITIONS} else self.settings.fields}
        lean = self.settings.model_copy(update=update | {"prepare": steps, "split": None})
        task = replace(self, settings=lean, usage=None, added=ExperimentSteps(), first=[])._prepared
        return replace(task, name=f"{self.name}.frames") if steps or lean.fields else task

    @cached_property
    def prepare(self) -> Task:
        return self.with_success_check(self._prepared, "prepare")

    @cached_property
    def _prepared(self) -> Task:
        own, later = self.settings.prepare, self.added.prepare
        name = f"{self.name}.{self.added.name}" if later else self.name
        if self.settings.generator:
            shared = self._generated()
        elif samples := self._imported or self._whole_samples():
            shared = self._from_shards(self.name, samples, own, later)
        elif own:
            shared = self._from_files(self.name, own)
        else:
            # The dataset has no steps, so the key is that of a dataset with the experiment's steps.
            return self._from_files(name, later)
        return self._from_shards(name, shared, later)

    @cached_property
    def shard(self) -> Task:
        shards, added = key_settings(self.settings.shards), self.added
        # Imported shards stay as they came, unless the config says otherwise.
        if self._prepared is not self._imported or self.settings.shards != ShardSettings():
            shards.setdefault("samples_per_shard", self.settings.samples_per_part)
        if shards["compression"] == "gzip":
            shards.setdefault("level", DEFAULT_GZIP_LEVEL)
        while_loading = TaskCode(f"experiments.{added.name}").keyed(added.while_loading)
        split = self.settings.split or (SPLIT_OF_SYNTHETIC if self.settings.generator else None)
        task = Task(
            "shard",
            f"{self.name}.{added.name}" if added.steps else self.name,
            key_settings({"split": split, WHILE_LOADING: while_loading or None}),
            {"samples": self.prepare},
            layout={"shards": shards},
            options={"dataset": self.name, "trains": bool(self.usage and self.usage.training)},
            resources=Resources(threads=self.settings.workers),
            check=self.check,
        )
        return self.with_success_check(task, "shard")

    def export(self, folder: Path) -> Task:
        task = Task(
            "export",
            self.name,
            key_settings({"geometry": self.settings.geometry}),
            {"samples": self.shard},
            layout=self.prepare.layout | self.shard.layout,
            options={"lineage": lineage(self.shard)},
            publish_to=(folder, "."),
        )
        return self.with_success_check(task, "export")

    def for_inference(self) -> "DatasetTasks":
        """The dataset without its split and its labelling steps, which only training needs."""
        steps = tuple(
            s for s in self.settings.prepare if not (s.tasks() or isinstance(s, AddingStep))
        )
        if steps != self.settings.prepare:
            dropped = (step for step in self.settings.prepare if step.tasks())
            gone = {LABELS, *(field for step in dropped for field in step.writes)}
            steps = tuple(s for s in steps if not (isinstance(s, FieldStep) and gone & {*s.reads}))
        lean = self.settings.model_copy(update={"prepare": steps, "split": None})
        return replace(self, settings=lean)

    def check(self) -> None:
        """Run the preflight check, unless an identical one has passed already."""
        # The fields of a reference or Python dataset are not known while planning.
        if self.settings.reference or self.settings.has_whole_samples:
            return
        usage = self.usage.model_dump_json(exclude={"experiment"}) if self.usage else ""
        known_by = (usage, *self.shared._preflight_key)
        if known_by not in self.preflighted:
            available = dict(self._available_files())
            self._preflight.run(
                Files(self.name, available, planning=True, listed_in=self.listed_in)
            )
            self.preflighted.add(known_by)

    @cached_property
    def _imported(self) -> Task | None:
        source = self.settings.reference
        return plan_reference(self.name, source, self.digests) if source else None

    def _from_files(self, name: str, steps: tuple[Step, ...]) -> Task:
        if not self.settings.fields:
            raise LonghaulError(
                f"datasets.{self.name}.fields is missing, so its files cannot become samples. "
                "Add it, as docs/datasets.md shows."
            )
        # A step with its own stage enters the key through its task, and only if that is read.
        steps = tuple(step for step in steps if not isinstance(step, StageStep))
        recipe = self.whole_recipe.model_copy(update={"prepare": steps})
        inputs = self._files_for(recipe) | self.step_inputs
        return self._prepare(name, recipe, inputs, self._preflight)

    def _generated(self) -> Task:
        """No measured sample is in it, so the files of its fields need not exist yet."""
        steps = tuple(step for step in self.settings.prepare if not isinstance(step, StageStep))
        recipe = Recipe(prepare=steps)
        inputs = self._files_for(recipe) | self.step_inputs
        return self._prepare(self.name, recipe, inputs, self._preflight)

    def _whole_samples(self) -> Task | None:
        """From `python` or `from_shards`, before any step."""
        python, shards = self.settings.python, self.settings.from_shards
        if not self.settings.has_whole_samples:
            return None
        files = [shards] if shards else self.settings.readable
        inputs = {FILE_ROLE + file: self._readable(file) for file in files}
        name = self.name + (".python" if python else ".shards") * bool(self.settings.prepare)
        preflight = Preflight(prepare=self.whole_recipe.prepare, usage=self.usage)
        return self._prepare(name, Recipe(python=python, from_shards=shards), inputs, preflight)

    def _from_shards(
        self, name: str, samples: Task, steps: tuple[Step, ...], later: tuple[Step, ...] = ()
    ) -> Task:
        if not steps:
            return samples
        preflight = Preflight(prepare=(*steps, *later, *self.added.while_loading), usage=self.usage)
        return self._prepare(name, Recipe(prepare=steps), {"samples": samples}, preflight)

    def _prepare(
        self, name: str, recipe: Recipe, inputs: dict[str, Task | LocalFile], preflight: Preflight
    ) -> Task:
        code = TaskCode(f"datasets.{self.name}")
        return Task(
            "prepare",
            name,
            key_settings(code.keyed(recipe)),
            inputs,
            code=code.copies,
            layout={"samples_per_part": self.settings.samples_per_part},
            options=self._options(preflight),
            resources=Resources(threads=self.settings.workers),
            check=self.check,
            scope=self._scope(recipe),
        )

    def _scope(self, recipe: Recipe) -> str:
        if is_scan(recipe.fields):
            return SCAN
        return MISREAD if self._field_files.were_misread(recipe.fields) else ""

    @property
    def _field_files(self) -> FieldFiles:
        return FieldFiles(self.settings.files, self._source, self.digests)

    @cached_property
    def _fields(self) -> dict[str, FieldSource]:
        return self._field_files.without_unused_geometry(self.settings.scaled_fields)

    def _step_task(
        self,
        step: StageStep,
        wanted: StepTask,
        earlier: dict[str, Task],
        publish_to: tuple[Path, str] | None = None,
    ) -> Task:
        fields = {name: each for name, each in self._fields.items() if name in wanted.fields}
        recipe = Recipe(fields=fields, prepare=wanted.steps)
        read = {role: earlier[role] for each in wanted.steps for role in each.tasks()}
        code = TaskCode(f"datasets.{self.name}")
        task = Task(
            step.STAGE.name,
            self.name + wanted.name_suffix,
            key_settings(code.keyed(recipe)) | key_settings({"split": wanted.split}),
            self._files_for(recipe) | read,
            code=code.copies,
            options=self._options(self._preflight) | {"device": wanted.device, "work": wanted.work},
            resources=Resources(gpus=1) if wanted.device == "cuda" else Resources(),
            check=self.check,
            publish_to=publish_to,
        )
        return self.with_success_check(task, step.STAGE.name)

    def _files_for(self, recipe: Recipe) -> dict[str, Task | LocalFile]:
        return {FILE_ROLE + file: self._readable(file) for file in recipe.files_read()}

    def _readable(self, file: str) -> Task | LocalFile:
        return self._source(file).unpacked if file in self.settings.files else self.run.task(file)

    @cached_property
    def _preflight(self) -> Preflight:
        split, geometry = self.settings.split, self.settings.geometry
        recipe: dict[str, Any] = dict(self.whole_recipe)
        if step := self.settings.generator:
            split, recipe["fields"] = None, {} if step.arrays() else recipe["fields"]
        return Preflight(**recipe, split=split, usage=self.usage, geometry=geometry)

    @cached_property
    def _preflight_key(self) -> list[str]:
        """Everything that the preflight check depends on, except the model."""
        files = (source.identity for source in self._read.values())
        return [self._preflight.model_dump_json(exclude={"usage"}), *files]

    def _options(self, preflight: Preflight) -> dict[str, Any]:
        preflighted = preflight.model_dump(mode="json")
        return {"dataset": self.name, "preflight": preflighted, "listed_in": self.listed_in}

    @cached_property
    def _read(self) -> dict[str, Task | LocalFile]:
        """Its files, and those of its shell stages that the recipe reads."""
        if (step := self.settings.generator) and step.arrays():
            return {ref.file: self._readable(ref.file) for ref in step.arrays()}
        stages = [name for name in self.run.names if name in self.whole_recipe.files_read()]
        return {file: self._readable(file) for file in (*self.sources, *stages)}

    def _available_files(self) -> Iterable[tuple[str, dict[str, Member]]]:
        for file, source in self._read.items():
            if isinstance(source, LocalFile):
                if not source.absence:
                    single = single_member(source.path, source.sha256, source.linked)
                    yield file, members_of(source.listing) if source.listing else single
                continue
            # A list's members are too many to look at in a dry run.
            if file in self.settings.files and self.settings.files[file].list:
                continue
            folder = self.store.folder(source.stage, source.name, source.key)
            if receipt := folder.finished():
                yield file, members_in(folder.path, receipt.outputs)
