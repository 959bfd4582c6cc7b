"""Settings of a dataset."""

from itertools import takewhile
from typing import Annotated, Any, Literal, Self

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

from longhaul.config.fields import fields_fault, grid_fault, has_lengths, with_scale
from longhaul.config.limits import MOST_STEPS
from longhaul.config.run import RunStages
from longhaul.config.step_order import order_fault, with_implied_reconstruct
from longhaul.config.success import DatasetSuccess, FileSuccess
from longhaul.fetch.settings import MOST_CONNECTIONS, Source
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from longhaul.models.autophasenn.steps import Centre, FlatField, Oversample, Upsample
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.ptychonn.steps import Patches, Reconstruct, Synthesise
from longhaul.models.unet.simulation import SimulatedCells
from longhaul.models.unet.steps import Classes
from longhaul.own.settings import ByName, Named
from longhaul.prepare.fields import is_stacked, mask_of
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.images import Bin, Cast, Crop, FftShift, Resize, Threshold
from longhaul.prepare.own_step import OwnStep
from longhaul.prepare.samples import (
    ADDED,
    FRAMES,
    IMAGE,
    LABEL,
    LABELS,
    FieldSource,
    MembersField,
    RasterField,
    RunLengthField,
)
from longhaul.prepare.splits import Split
from longhaul.prepare.step import FieldStep, Step, steps_on
from longhaul.schema import Effect, Name, Settings

SOURCE_KINDS = ("url", "path", "simulate")


def _name_the_step(value: Any) -> Any:
    """Users write `- fftshift` or `- bin: {factor: 2}`."""
    if isinstance(value, str):
        return {"step": value}
    if isinstance(value, dict) and "step" not in value:
        name, parameters = next(iter(value.items()), (None, None))
        if len(value) != 1 or not isinstance(parameters, dict | None):
            raise ValueError("must be one step with its settings under it, as in bin: {factor: 2}")
        return (parameters or {}) | {"step": name}
    return value


# Those that need nothing but the sample, and so can run anywhere.
_Alone = (
    Crop | Bin | Resize | FftShift | Threshold | Cast | Upsample | Oversample | Centre | Classes
)
SampleStep = Annotated[_Alone | OwnStep, ByName("step"), BeforeValidator(_name_the_step)]
AnyStep = Annotated[
    _Alone | FlatField | Patches | Reconstruct | Synthesise | OwnStep,
    ByName("step"),
    BeforeValidator(_name_the_step),
]
SampleSteps = Annotated[tuple[SampleStep, ...], Field(max_length=MOST_STEPS)]
AnySimulation = Annotated[
    SimulatedScan | SimulatedCrystals | SimulatedCells, Field(discriminator="name")
]


class LayeredSource(Source):
    # Have the address prove once that it gives the pinned bytes, even if the store holds those.
    # config/layers.py sets it where a layer changes the address, and inherits the checksum.
    confirm: Annotated[bool, Effect.NONE] = False


class FileSettings(LayeredSource):
    simulate: AnySimulation | None = None
    list: bool = False  # whether the file only lists the addresses of the data
    limit: PositiveInt | None = None
    connections: Annotated[int, Field(ge=1, le=MOST_CONNECTIONS), Effect.NONE] = 16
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
    """How samples lie in files. These give the files a new key, but not what is made from them."""

    compression: Literal["none", "zstd", "gzip", "lzf"] = "none"
    level: Annotated[int, Field(ge=1, le=9)] | None = None
    samples_per_shard: PositiveInt | None = None

    @model_validator(mode="after")
    def _level_is_for_gzip(self) -> Self:
        if self.level and self.compression != "gzip":
            raise ValueError("has a level, which only gzip takes. Set compression: gzip")
        return self


class Recipe(Settings):
    """From a dataset's files to its samples."""

    fields: dict[Name, FieldSource] = Field(default_factory=dict)
    python: Named | None = None  # the user's code that makes the samples, in place of `fields`
    prepare: tuple[AnyStep, ...] = ()
    allow_missing: Annotated[NonNegativeInt | None, AfterValidator(lambda n: n or None)] = None

    @property
    def is_by_members(self) -> bool:
        has_members = any(isinstance(field, MembersField) for field in self.fields.values())
        return has_members and not is_stacked(self.fields)

    @property
    def reconstruct(self) -> Reconstruct | None:
        return next((step for step in self.prepare if isinstance(step, Reconstruct)), None)

    @property
    def steps_before_reconstruct(self) -> tuple[AnyStep, ...]:
        return tuple(takewhile(lambda step: not isinstance(step, Reconstruct), self.prepare))

    @property
    def from_probe(self) -> Synthesise | None:
        """The step that makes all samples to train on, where there are no labels."""
        return next((s for s in self.prepare if isinstance(s, Synthesise) and s.probe), None)

    @property
    def has_given_labels(self) -> bool:
        is_cut = any(isinstance(step, Patches) and step.image for step in self.prepare)
        return is_cut or LABELS in self.fields

    @property
    def measured_steps(self) -> tuple[FieldStep, ...]:
        """Those that leave the frames as a probe would give them, and not yet fit for a network."""
        if self.reconstruct or self.from_probe:
            before = takewhile(lambda s: not isinstance(s, Reconstruct | Synthesise), self.prepare)
            return steps_on(FRAMES, tuple(before))
        steps = [step for step in self.frame_steps if not step.varies_by_epoch]
        while steps and not (
            isinstance(steps[-1], Crop | FftShift) or getattr(steps[-1], "above", None)
        ):
            steps.pop()
        return tuple(steps)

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
        return [*self.field_files(), *(ref.file for step in self.prepare for ref in step.arrays())]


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
    success: Annotated[DatasetSuccess, Effect.NONE] = DatasetSuccess()

    @property
    def readable(self) -> list[str]:
        """What a field may name as its file."""
        return [*self.files, *(stage.name for stage in self.run)]

    @property
    def scaled_fields(self) -> dict[str, FieldSource]:
        before = self.steps_before_reconstruct if self.reconstruct else None
        return with_scale(self.fields, self.geometry, before)

    @field_validator("prepare")
    @classmethod
    def _with_a_probe_for_given_labels(
        cls, steps: tuple[AnyStep, ...], info: ValidationInfo
    ) -> tuple[Step, ...]:
        return with_implied_reconstruct(steps, has_labels=LABELS in info.data.get("fields", ()))

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not self.reference and not self.readable and not self.python:
            raise ValueError("needs files, run, or the reference of an exported dataset. Add one")
        if twice := self.files.keys() & {stage.name for stage in self.run}:
            raise ValueError(f"has a file and a stage that are both {min(twice)}. Rename one")
        if self.python and (self.fields or self.reference):
            raise ValueError("has python, which makes its samples. Remove fields and reference")
        if self.python and any(file.list for file in self.files.values()):
            raise ValueError("has python, which is given paths, and a list has none. Use fields")
        if self.python and not all(step.stands_alone for step in self.prepare):
            raise ValueError("has python, and a step that needs fields. Remove the step")
        if self.reference and (self.files or self.fields):
            raise ValueError(
                "has a reference, which brings its own samples. Remove files and fields"
            )
        if self.reference and not all(step.stands_alone for step in self.prepare):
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
        if self.is_by_members and self.reconstruct:
            raise ValueError(
                "has fields with members, but reconstruct needs one array of positions"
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
    def _steps_are_in_order(self) -> Self:
        if self.from_probe and self.split and (self.split.by != "random" or self.split.test):
            raise ValueError(
                "synthesises from a probe alone, so its samples have no places, and its whole scan "
                "is held out. Remove split, or make it random with `test: 0`"
            )
        if fault := order_fault(self.prepare) or grid_fault(self.geometry, self.prepare):
            raise ValueError(fault)
        return self

    @model_validator(mode="after")
    def _pixel_size_is_known(self) -> Self:
        is_known = self.geometry.pixel_size_m or has_lengths(self.fields)
        if self.reconstruct and not is_known and self.geometry.distance_m:
            before = self.steps_before_reconstruct
            if any(isinstance(step, Crop) and step.field == FRAMES for step in before):
                raise ValueError(
                    "crops its frames before it reconstructs, which changes the object's pixel "
                    "size. State it, as geometry.pixel_size_m"
                )
        return self
