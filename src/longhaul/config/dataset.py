"""Settings of a dataset."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from longhaul import registry
from longhaul.config.choices import AnySimulation, AnyStep, SampleStep
from longhaul.config.fields import fields_fault, with_scale
from longhaul.config.layers import SOURCE_KINDS
from longhaul.config.limits import MOST_STEPS
from longhaul.config.run import RunStages
from longhaul.config.steps import first_fault, geometry_fault, order_fault
from longhaul.config.success import DatasetSuccess, FileSuccess, with_plugin_stages
from longhaul.fetch.settings import MAX_CONNECTIONS, Source
from longhaul.models.stage_step import StageStep
from longhaul.prepare.fields import is_stacked, mask_of
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.samples import (
    ADDED,
    FRAMES,
    IMAGE,
    LABEL,
    FieldSource,
    MembersField,
    RasterField,
    RunLengthField,
)
from longhaul.prepare.splits import Split
from longhaul.prepare.step import AddingStep, FieldStep, Step, steps_on
from longhaul.prepare.user_dataset import PythonDataset
from longhaul.schema import Effect, Name, Settings

SampleSteps = Annotated[tuple[SampleStep, ...], Field(max_length=MOST_STEPS)]


class LayeredSource(Source):
    # Download once from this URL to verify its checksum, even if the store already has the file.
    # config/layers.py sets it when a layer changes the URL but inherits the checksum.
    confirm: Annotated[bool, Effect.NONE] = False


class FileSettings(LayeredSource):
    simulate: AnySimulation | None = None
    list: bool = False  # whether the file only lists the addresses of the data
    limit: PositiveInt | None = None
    connections: Annotated[int, Field(ge=1, le=MAX_CONNECTIONS), Effect.NONE] = 16
    success: Annotated[FileSuccess, Effect.NONE] = FileSuccess()

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in SOURCE_KINDS) != 1:
            raise ValueError("needs exactly one of url, path and simulate")
        return self

    @model_validator(mode="after")
    def _list_is_declared(self) -> Self:
        if self.list and self.simulate:
            raise ValueError("is simulated, so it is no list. Remove list")
        if not self.list and (given := {"limit", "connections"} & self.model_fields_set):
            raise ValueError(f"has {min(given)}, which only a list takes. Add list: true")
        return self


class ReferenceSettings(LayeredSource):
    """The index of a dataset that another project has exported."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.url is None) == (self.path is None):
            raise ValueError("needs exactly one of url and path")
        if given := {"max_expanded_gb", "max_members"} & self.model_fields_set:
            raise ValueError(f"has {min(given)}, but nothing of it is unpacked. Remove that")
        return self


class ShardSettings(Settings):
    """The shards' layout. A change rewrites the shards, but reruns nothing downstream."""

    compression: Literal["none", "zstd", "gzip", "lzf"] = "none"
    level: Annotated[int, Field(ge=1, le=9)] | None = None
    samples_per_shard: PositiveInt | None = None

    @model_validator(mode="after")
    def _level_is_for_gzip(self) -> Self:
        if self.level and self.compression != "gzip":
            raise ValueError("has a level, which only gzip takes. Set compression: gzip")
        return self


class Recipe(Settings):
    """The settings that turn a dataset's files into samples."""

    fields: dict[Name, FieldSource] = Field(default_factory=dict)
    # In place of `fields`: the user's code that makes the samples, or a file with their shards.
    python: PythonDataset | None = None
    from_shards: Name | None = None
    prepare: tuple[AnyStep, ...] = ()
    allow_missing: Annotated[NonNegativeInt | None, AfterValidator(lambda n: n or None)] = None

    @property
    def has_whole_samples(self) -> bool:
        """Whether its samples come complete, so that their fields are known only in the job."""
        return bool(self.python or self.from_shards)

    @property
    def is_by_members(self) -> bool:
        has_members = any(isinstance(field, MembersField) for field in self.fields.values())
        return has_members and not is_stacked(self.fields)

    @property
    def stage_steps(self) -> tuple[StageStep, ...]:
        return tuple(step for step in self.prepare if isinstance(step, StageStep))

    @property
    def generator(self) -> AddingStep | None:
        """The step that makes all training samples, if the measured ones are only for inference."""
        adding = (step for step in self.prepare if isinstance(step, AddingStep))
        return next((step for step in adding if step.replaces_samples), None)

    @property
    def frame_steps(self) -> tuple[FieldStep, ...]:
        return steps_on(FRAMES, self.prepare)

    def field_files(self) -> list[str]:
        files = [f.file for f in self.fields.values() if not isinstance(f, RasterField)]
        files += [mask.file for mask in map(mask_of, self.fields.values()) if mask]
        return files + [index for index in self.crop_indexes if index]

    @property
    def crop_indexes(self) -> set[str | None]:
        return {f.crops for f in self.fields.values() if isinstance(f, MembersField)}

    def files_read(self) -> list[str]:
        of_steps = [ref.file for step in self.prepare for ref in step.arrays()]
        return [*self.field_files(), *of_steps, *filter(None, [self.from_shards])]


class DatasetSettings(Recipe):
    files: dict[Name, FileSettings] = Field(default_factory=dict)
    prepare: Annotated[tuple[AnyStep, ...], Field(max_length=MOST_STEPS)] = ()
    reference: ReferenceSettings | None = None
    geometry: Geometry = Geometry()
    split: Split | None = None
    shards: ShardSettings = ShardSettings()
    samples_per_part: PositiveInt = 1024
    workers: Annotated[PositiveInt | None, Effect.NONE] = None
    run: RunStages = ()
    success: Annotated[DatasetSuccess, BeforeValidator(with_plugin_stages), Effect.NONE] = (
        DatasetSuccess()
    )

    @property
    def readable(self) -> list[str]:
        """The names that a field's `file` may have: those of its files and shell stages."""
        return [*self.files, *(stage.name for stage in self.run)]

    @property
    def scaled_fields(self) -> dict[str, FieldSource]:
        defining = next((step for step in self.stage_steps if step.DEFINES_PIXEL_SIZE), None)
        before = self.prepare[: self.prepare.index(defining)] if defining else None
        return with_scale(self.fields, self.geometry, before)

    @field_validator("prepare")
    @classmethod
    def _with_implied_steps(
        cls, steps: tuple[AnyStep, ...], info: ValidationInfo
    ) -> tuple[Step, ...]:
        for spec in registry.models_for(steps):
            steps = spec.hooks.complete_steps(steps, info.data.get("fields", ()))
        return steps

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not self.reference and not self.readable and not self.python:
            raise ValueError("needs files, run, or the reference of an exported dataset. Add one")
        if twice := self.files.keys() & {stage.name for stage in self.run}:
            raise ValueError(f"has a file and a stage that are both {min(twice)}. Rename one")
        if self.python and self.from_shards:
            raise ValueError("has both python and from_shards to make its samples. Remove one")
        key = "python" if self.python else "from_shards"
        if self.has_whole_samples and (self.fields or self.reference):
            raise ValueError(f"has {key}, which makes its samples. Remove fields and reference")
        if self.has_whole_samples and any(file.list for file in self.files.values()):
            raise ValueError(f"has {key}, which is given paths, and a list has none. Use fields")
        if self.has_whole_samples and not all(step.is_self_contained for step in self.prepare):
            raise ValueError(f"has {key}, and a step that needs fields. Remove the step")
        if self.reference and (self.files or self.fields):
            raise ValueError(
                "has a reference, which brings its own samples. Remove files and fields"
            )
        if self.reference and not all(step.is_self_contained for step in self.prepare):
            raise ValueError("has a reference, and a step that needs its files. Remove the step")
        return self

    @model_validator(mode="after")
    def _fields_are_sound(self) -> Self:
        readable = set(self.readable)
        for file in self.files_read():
            if file not in readable:
                raise ValueError(
                    f"reads the file {file}, which is not among its files: "
                    f"{', '.join(self.readable)}. Name one of those"
                )
        if self.fields and not self.field_files():
            raise ValueError("has no field that comes from a file. Add one")
        if fault := fields_fault(self.fields):
            raise ValueError(fault)
        is_of_many = self.is_by_members or any(file.list for file in self.files.values())
        if self.allow_missing and self.fields and not is_of_many:
            raise ValueError("has allow_missing, but no list and no field with members. Remove it")
        if len(self.crop_indexes) > 1:
            raise ValueError("has fields that differ in crops. Give all the same index")
        if self.is_by_members and self.stage_steps:
            raise ValueError(
                f"has fields with members, but {self.stage_steps[0].step} needs each as one array"
            )
        if taken := set(ADDED) & set(self.fields):
            raise ValueError(f"has a field {taken.pop()}, a name that longhaul uses. Rename it")
        return self

    @model_validator(mode="after")
    def _images_are_sound(self) -> Self:
        for name, field in self.fields.items():
            if isinstance(field, RunLengthField) and name != LABEL:
                raise ValueError(f"has run_lengths in {name}. Name that field {LABEL}")
            for key in ("channels", "ragged") if name != IMAGE else ():
                if getattr(field, key, None):
                    raise ValueError(f"has {key} in {name}, and only {IMAGE} takes it. Remove it")
        others = self.fields.keys() - {IMAGE, LABEL}
        if not isinstance(image := self.fields.get(IMAGE), MembersField):
            return self
        if others:
            raise ValueError(f"has the field {min(others)} beside {IMAGE}. Name the masks {LABEL}")
        has_runs = isinstance(self.fields.get(LABEL), RunLengthField)
        if image.crops and (image.channels or image.ragged or has_runs):
            raise ValueError("has crops, so it takes no channels, ragged or run_lengths. Keep one")
        return self

    @model_validator(mode="after")
    def _steps_fit_together(self) -> Self:
        hooks = (spec.hooks for spec in registry.models_for(self.prepare))
        if fault := (
            order_fault(self.prepare)
            or geometry_fault(self.prepare, self.geometry)
            or first_fault(each.dataset_fault(self) for each in hooks)
        ):
            raise ValueError(fault)
        return self
