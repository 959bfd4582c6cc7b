"""The tasks of one dataset."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul.config.dataset import AnyStep, DatasetSettings, Recipe, ShardSettings
from longhaul.config.placeholders import FILES, SHARDS, STAGES, UNPACKED
from longhaul.config.resources import Resources
from longhaul.config.survey import Survey, Use
from longhaul.errors import LonghaulError
from longhaul.formats.members import FILE_ROLE, Files, Member, members_in, members_of, single_member
from longhaul.models.ptychonn.steps import RECONSTRUCTION, Reconstruct
from longhaul.own.keying import TaskCode
from longhaul.plan.fields import FieldFiles
from longhaul.plan.provenance import lineage
from longhaul.plan.runs import Named, RunList
from longhaul.plan.sources import SourceTasks, name_of, plan_reference, plan_source
from longhaul.plan.success import gated
from longhaul.plan.task import LocalFile, Task
from longhaul.prepare.fields import FieldSource
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS, is_scan
from longhaul.prepare.splits import RandomSplit, Split
from longhaul.prepare.step import AddingStep, FieldStep
from longhaul.schema import decisive
from longhaul.store.folders import Store

DEFAULT_GZIP_LEVEL = 4
# No experiment's name has a dot.
LABELS_SUFFIX = ".labels"
# The scope of a stage's version, for a detector's frames with their positions.
SCAN = "scan"
# And for files that an earlier version read otherwise.
MISREAD = "misread"
SPLIT_OF_SYNTHETIC = RandomSplit(by="random", val=0.04, test=0)


@dataclass(frozen=True)
class Variant:
    """The steps that an experiment adds to its dataset's."""

    name: str = ""
    prepare: tuple[AnyStep, ...] = ()
    while_loading: tuple[AnyStep, ...] = ()

    @property
    def steps(self) -> tuple[AnyStep, ...]:
        return *self.prepare, *self.while_loading


@dataclass(frozen=True)
class DatasetTasks:
    """Each task is planned when first asked for, so a target is not held up by another's files."""

    name: str
    settings: DatasetSettings
    store: Store
    digests: Path
    results: Path
    site_setup: tuple[str, ...] = ()
    use: Use | None = None
    variant: Variant = field(default_factory=Variant)
    # Shared with the copy that each experiment makes, so that a folder is listed only once.
    planned: dict[str, SourceTasks] = field(default_factory=dict, repr=False)
    # Likewise, the surveys that have found no fault.
    surveyed: set[tuple[str, ...]] = field(default_factory=set, repr=False)
    # And the first of the copies that experiments with no steps of their own have made.
    first: list["DatasetTasks"] = field(default_factory=list, repr=False)

    @property
    def shared(self) -> "DatasetTasks":
        """This copy, or that of an earlier experiment, if its tasks have the same keys."""
        if self.variant.steps or not (self.use and self.use.training):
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

    def gated(self, task: Task, stage: str) -> Task:
        conditions = getattr(self.settings.success, stage)
        return gated(task, conditions, f"datasets.{self.name}.success.{stage}")

    @property
    def all_sources(self) -> list[SourceTasks]:
        imported = self._imported
        return [SourceTasks(imported, imported)] if imported else list(self.sources.values())

    @cached_property
    def whole_recipe(self) -> Recipe:
        """From the files to what the model is given."""
        steps = (*self.settings.prepare, *self.variant.steps)
        return Recipe(
            fields=self._fields,
            python=self.settings.python,
            prepare=steps,
            allow_missing=self.settings.allow_missing,
        )

    @property
    def listed_in(self) -> dict[str, str]:
        """By kind of step, the settings that list it."""
        variant = self.variant
        lists = {
            f"datasets.{self.name}.prepare": self.settings.prepare,
            f"experiments.{variant.name}.prepare": variant.prepare,
            f"experiments.{variant.name}.{WHILE_LOADING}": variant.while_loading,
        }
        kinds = {name: {step.step for step in steps} for name, steps in lists.items()}
        return {
            step.step: " or ".join(name for name in kinds if step.step in kinds[name])
            for step in variant.steps
        }

    @property
    def labels_from(self) -> Task | None:
        return self.reconstruction if any(s.tasks() for s in self.settings.prepare) else None

    @cached_property
    def reconstruction(self) -> Task | None:
        """What the labels are cut from."""
        step, split = self.settings.reconstruct, self.settings.split
        if not step:
            return None
        is_reached = split and not self.settings.from_probe and step.reaches_test_of(split)
        held_out = split if is_reached else None
        shown_in = (self.results / (self.name + LABELS_SUFFIX), ".")
        return self._reconstruct(self.name, step, held_out, shown_in)

    @cached_property
    def reference(self) -> Task | None:
        """What a prediction is scored against, unless that is labels that were given."""
        step = self.settings.reconstruct
        if not step or (step.image and self.settings.has_given_labels):
            return None
        return self._reconstruct(f"{self.name}.whole", step.of_whole_scan())

    def as_measured(self, steps: tuple[FieldStep, ...]) -> Task | None:
        """Its frames after only those steps, if the samples' have been through more."""
        if steps == self.whole_recipe.frame_steps:
            return None
        needed = {FRAMES, POSITIONS, *(field for step in steps for field in step.reads)}
        fields = {name: each for name, each in self.settings.fields.items() if name in needed}
        update = {"fields": fields if needed == {FRAMES, POSITIONS} else self.settings.fields}
        lean = self.settings.model_copy(update=update | {"prepare": steps, "split": None})
        task = replace(self, settings=lean, use=None, variant=Variant(), first=[])._prepared
        return replace(task, name=f"{self.name}.frames") if steps or lean.fields else task

    @cached_property
    def prepare(self) -> Task:
        return self.gated(self._prepared, "prepare")

    @cached_property
    def _prepared(self) -> Task:
        own, later = self.settings.prepare, self.variant.prepare
        name = f"{self.name}.{self.variant.name}" if later else self.name
        if self.settings.from_probe:
            shared = self._from_probe()
        elif samples := self._imported or self._from_python():
            shared = self._from_shards(self.name, samples, own, later)
        elif own:
            shared = self._from_files(self.name, own)
        else:
            # Nothing but the files is shared, so the key is that of a dataset with these steps.
            return self._from_files(name, later)
        return self._from_shards(name, shared, later)

    @cached_property
    def shard(self) -> Task:
        shards, variant = decisive(self.settings.shards), self.variant
        # Imported shards stay as they came, unless the config says otherwise.
        if self._prepared is not self._imported or self.settings.shards != ShardSettings():
            shards.setdefault("samples_per_shard", self.settings.samples_per_part)
        if shards["compression"] == "gzip":
            shards.setdefault("level", DEFAULT_GZIP_LEVEL)
        while_loading = TaskCode(f"experiments.{variant.name}").keyed(variant.while_loading)
        split = self.settings.split or (SPLIT_OF_SYNTHETIC if self.settings.from_probe else None)
        task = Task(
            "shard",
            f"{self.name}.{variant.name}" if variant.steps else self.name,
            decisive({"split": split, WHILE_LOADING: while_loading or None}),
            {"samples": self.prepare},
            layout={"shards": shards},
            options={"dataset": self.name, "trains": bool(self.use and self.use.training)},
            resources=Resources(threads=self.settings.workers),
            check=self.check,
        )
        return self.gated(task, "shard")

    def export(self, folder: Path) -> Task:
        task = Task(
            "export",
            self.name,
            decisive({"geometry": self.settings.geometry}),
            {"samples": self.shard},
            layout=self.prepare.layout | self.shard.layout,
            options={"lineage": lineage(self.shard)},
            shown_in=(folder, "."),
        )
        return self.gated(task, "export")

    def for_inference(self) -> "DatasetTasks":
        """The dataset less what only training needs: a split, and labels for each frame."""
        steps = tuple(
            s for s in self.settings.prepare if not (s.tasks() or isinstance(s, AddingStep))
        )
        if steps != self.settings.prepare:
            steps = tuple(s for s in steps if not (isinstance(s, FieldStep) and LABELS in s.reads))
        lean = self.settings.model_copy(update={"prepare": steps, "split": None})
        return replace(self, settings=lean)

    def check(self) -> None:
        """The survey, run once for all tasks and experiments that have the same."""
        # A reference dataset's fields are known only once it has come; Python's, once it runs.
        if self.settings.reference or self.settings.python:
            return
        use = self.use.model_dump_json(exclude={"experiment"}) if self.use else ""
        known_by = (use, *self.shared._surveyed_as)
        if known_by not in self.surveyed:
            at_hand = dict(self._files_at_hand())
            self._survey.run(Files(self.name, at_hand, planning=True, listed_in=self.listed_in))
            self.surveyed.add(known_by)

    @cached_property
    def _imported(self) -> Task | None:
        source = self.settings.reference
        return plan_reference(self.name, source, self.digests) if source else None

    def _from_files(self, name: str, steps: tuple[AnyStep, ...]) -> Task:
        if not self.settings.fields:
            raise LonghaulError(
                f"datasets.{self.name}.fields is missing, so its files cannot become samples. "
                "Add it, as docs/datasets.md shows."
            )
        # The reconstruct step counts through its task's identity, and only if it is used.
        steps = tuple(step for step in steps if not isinstance(step, Reconstruct))
        recipe = self.whole_recipe.model_copy(update={"prepare": steps})
        inputs = self._files_for(recipe)
        if self.labels_from:
            inputs[RECONSTRUCTION] = self.labels_from
        return self._prepare(name, recipe, inputs, self._survey)

    def _from_probe(self) -> Task:
        """No measured frame is in it. With a probe from a file, its scan need not exist yet."""
        steps = tuple(step for step in self.settings.prepare if not isinstance(step, Reconstruct))
        recipe = Recipe(prepare=steps)
        inputs = self._files_for(recipe)
        if self.labels_from:
            inputs[RECONSTRUCTION] = self.labels_from
        return self._prepare(self.name, recipe, inputs, self._survey)

    def _from_python(self) -> Task | None:
        if not self.settings.python:
            return None
        inputs = {FILE_ROLE + file: self._readable(file) for file in self.settings.readable}
        name = self.name + ".python" * bool(self.settings.prepare)
        survey = Survey(prepare=self.whole_recipe.prepare, use=self.use)
        return self._prepare(name, Recipe(python=self.settings.python), inputs, survey)

    def _from_shards(
        self, name: str, samples: Task, steps: tuple[AnyStep, ...], later: tuple[AnyStep, ...] = ()
    ) -> Task:
        if not steps:
            return samples
        survey = Survey(prepare=(*steps, *later, *self.variant.while_loading), use=self.use)
        return self._prepare(name, Recipe(prepare=steps), {"samples": samples}, survey)

    def _prepare(
        self, name: str, recipe: Recipe, inputs: dict[str, Task | LocalFile], survey: Survey
    ) -> Task:
        code = TaskCode(f"datasets.{self.name}")
        return Task(
            "prepare",
            name,
            decisive(code.keyed(recipe)),
            inputs,
            code=code.copies,
            layout={"samples_per_part": self.settings.samples_per_part},
            options=self._options(survey),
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
        return self._field_files.without_idle_geometry(self.settings.scaled_fields)

    def _reconstruct(
        self,
        name: str,
        step: Reconstruct,
        held_out: Split | None = None,
        shown_in: tuple[Path, str] | None = None,
    ) -> Task:
        before = self.settings.steps_before_reconstruct
        needed = {FRAMES, POSITIONS, *[LABELS] * (step.image == LABELS)}
        recipe = Recipe(
            fields={n: each for n, each in self._fields.items() if n in needed},
            prepare=(
                *(s for s in before if isinstance(s, FieldStep) and needed & {*s.writes}),
                step,
            ),
        )
        inputs, code = self._files_for(recipe), TaskCode(f"datasets.{self.name}")
        task = Task(
            "reconstruct",
            name,
            decisive(code.keyed(recipe)) | decisive({"split": held_out}),
            inputs,
            code=code.copies,
            options=self._options(self._survey) | {"device": step.device},
            resources=Resources(gpus=1) if step.device == "cuda" else Resources(),
            check=self.check,
            shown_in=shown_in,
        )
        return self.gated(task, "reconstruct")

    def _files_for(self, recipe: Recipe) -> dict[str, Task | LocalFile]:
        return {FILE_ROLE + file: self._readable(file) for file in recipe.files_read()}

    def _readable(self, file: str) -> Task | LocalFile:
        return self._source(file).unpacked if file in self.settings.files else self.run.task(file)

    @cached_property
    def _survey(self) -> Survey:
        split, geometry = self.settings.split, self.settings.geometry
        recipe: dict[str, Any] = dict(self.whole_recipe)
        if step := self.settings.from_probe:
            split, recipe["fields"] = None, {} if step.arrays() else recipe["fields"]
        return Survey(**recipe, split=split, use=self.use, geometry=geometry)

    @cached_property
    def _surveyed_as(self) -> list[str]:
        """All that decides what the survey finds, but the model."""
        files = (source.identity for source in self._read.values())
        return [self._survey.model_dump_json(exclude={"use"}), *files]

    def _options(self, survey: Survey) -> dict[str, Any]:
        surveyed = survey.model_dump(mode="json")
        return {"dataset": self.name, "survey": surveyed, "listed_in": self.listed_in}

    @cached_property
    def _read(self) -> dict[str, Task | LocalFile]:
        """Its files, and those of its own stages that the recipe reads."""
        if (step := self.settings.from_probe) and step.arrays():
            return {ref.file: self._readable(ref.file) for ref in step.arrays()}
        stages = [name for name in self.run.names if name in self.whole_recipe.files_read()]
        return {file: self._readable(file) for file in (*self.sources, *stages)}

    def _files_at_hand(self) -> Iterable[tuple[str, dict[str, Member]]]:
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
