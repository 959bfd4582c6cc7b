"""Settings of a training. Planning reads these, so they import no torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from longhaul.schema import NAME_PATTERN, Effect, Settings

DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["float32", "auto", "bf16", "fp16"]

USED_BY = {
    "half_cycle_epochs": ("cyclic",),
    "decay_epochs": ("step", "plateau"),
    "decay_factor": ("step", "plateau"),
}
# These are in no key, so a job gets them among its options.
FREE_IN_A_JOB = {"checkpoint_every_s", "node_copy", "preload"}


class TrainSettings(Settings):
    epochs: PositiveInt = 60
    patience: PositiveInt | None = None
    batch_size: PositiveInt = 64
    micro_batch_size: PositiveInt | None = None
    precision: Precision = "float32"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    schedule: Literal["cyclic", "one_cycle", "step", "plateau", "constant"] = "cyclic"
    half_cycle_epochs: PositiveFloat = 6.0
    decay_epochs: PositiveInt = 10
    decay_factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    # What it names is an input of the task, so the name itself is in no key.
    init_from: Annotated[Annotated[str, StringConstraints(min_length=1)] | None, Effect.NONE] = None
    shuffle_block: PositiveInt | None = None
    node_copy: Annotated[bool | str, Effect.NONE] = False
    preload: Annotated[bool, Effect.NONE] = False
    checkpoint_every_s: Annotated[NonNegativeFloat, Effect.NONE] = 300.0
    device: Annotated[DeviceName, Effect.ROUNDING] = "auto"

    @field_validator(*USED_BY)
    @classmethod
    def _keep_other_schedules_out_of_the_key(cls, given: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        is_used = info.data.get("schedule") in USED_BY[name]
        return given if is_used else cls.model_fields[name].default

    @field_validator("micro_batch_size")
    @classmethod
    def _keep_a_whole_batch_out_of_the_key(cls, size: int | None, info: ValidationInfo) -> Any:
        return size if size and size < info.data.get("batch_size", 0) else None

    @field_validator("shuffle_block")
    @classmethod
    def _keep_a_plain_shuffle_out_of_the_key(cls, block: int | None) -> int | None:
        return None if block == 1 else block

    @field_validator("node_copy", mode="before")
    @classmethod
    def _is_a_switch_or_a_place(cls, given: Any) -> Any:
        if not isinstance(given, bool) and not str(given).startswith(("/", "$", "~")):
            raise ValueError(f"must be true, false or a folder's whole path, not {given!r}")
        return given

    @property
    def parent(self) -> str | None:
        """The experiment that `init_from` names. What cannot be a name is a file's path."""
        return self.init_from if re.fullmatch(NAME_PATTERN, self.init_from or "") else None
