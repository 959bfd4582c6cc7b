"""An experiment's `train` settings. Planning reads these, so they import no torch."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from longhaul.schema import NAME_PATTERN, Effect, Name, Settings
from longhaul.training.finetuning_settings import InitWeights, Patterns
from longhaul.training.optimizer_settings import (
    SCHEDULERS,
    SHORT_NAMES,
    OptimizerSettings,
    ParamGroups,
    SchedulerSettings,
)
from longhaul.usercode.settings import USER_CODE, BuiltIn, Named, is_reference

DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["float32", "auto", "bf16", "fp16"]
ScheduleName = Literal["cyclic", "one_cycle", "cosine", "step", "milestones", "plateau", "constant"]

# The schedules that read each setting. Under any other it is reset, to stay out of the key.
USED_BY = {
    "half_cycle_epochs": ("cyclic",),
    "decay_epochs": ("step", "plateau"),
    "decay_factor": ("step", "milestones", "plateau"),
    "milestones": ("milestones",),
    "min_lr": ("cyclic", "one_cycle", "cosine", "step", "milestones", "plateau"),
}
# These are in no key, so a job gets them among its options.
FREE_IN_A_JOB = {"checkpoint_every_s", "node_copy", "preload"}
DEFAULT_LR = 1e-3
VAL_LOSS = "val_loss"
# Other entries of metrics.json.
RESERVED_METRICS = ("loss", "samples", "split", "warnings", "format", "format_version")


def _schedule_kind(given: Any) -> str:
    is_named = not isinstance(given, str) or is_reference(given) or given in SHORT_NAMES[SCHEDULERS]
    return USER_CODE if is_named else str(BuiltIn.tag)


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple | None) else [given]


Schedule = Annotated[
    Annotated[ScheduleName, BuiltIn] | Annotated[SchedulerSettings, Tag(USER_CODE)],
    Discriminator(_schedule_kind),
]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class TrainSettings(Settings):
    epochs: PositiveInt = 60
    patience: PositiveInt | None = None
    batch_size: PositiveInt = 64
    micro_batch_size: PositiveInt | None = None
    drop_last: bool | None = None
    precision: Precision = "float32"
    lr: PositiveFloat = DEFAULT_LR
    weight_decay: NonNegativeFloat = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    optimizer: Annotated[tuple[OptimizerSettings, ...] | None, BeforeValidator(_as_list)] = None
    param_groups: Annotated[ParamGroups | None, BeforeValidator(_as_list)] = None
    clip_grad_norm: PositiveFloat | None = None
    clip_grad_value: PositiveFloat | None = None
    ema_decay: Fraction | None = None
    schedule: Schedule = "cyclic"
    half_cycle_epochs: PositiveFloat = 6.0
    decay_epochs: PositiveInt = 10
    decay_factor: Fraction = 0.5
    milestones: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(_as_list)] = None
    min_lr: NonNegativeFloat | None = None
    warmup_epochs: NonNegativeFloat | None = None
    warmup_steps: NonNegativeInt | None = None
    metrics: dict[Name, Named] | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    target: float | None = None
    # What it names is an input of the task, so the name itself is in no key.
    init_from: Annotated[Annotated[str, StringConstraints(min_length=1)] | None, Effect.NONE] = None
    init_weights: InitWeights | None = None
    freeze: Patterns = None
    sample_weights: Name | None = None
    balance_by: Name | None = None
    shuffle_block: PositiveInt | None = None
    node_copy: Annotated[bool | str, Effect.NONE] = False
    preload: Annotated[bool, Effect.NONE] = False
    checkpoint_every_s: Annotated[NonNegativeFloat, Effect.NONE] = 300.0
    device: Annotated[DeviceName, Effect.ROUNDING] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _take_lr_from_optimizer_params(cls, given: Any) -> Any:
        """A single optimizer's `lr` and `weight_decay` give one key, wherever they are written."""
        optimizers = _as_list(given.get("optimizer")) if isinstance(given, dict) else None
        if not optimizers or optimizers[1:] or not isinstance(optimizers[0], dict):
            return given
        if not isinstance(params := optimizers[0].get("params"), dict):
            return given
        moved = {name: params[name] for name in ("lr", "weight_decay") if name in params}
        if twice := moved.keys() & given.keys():
            raise ValueError(f"has {min(twice)}, and so do its optimizer's params. Remove one")
        rest = {name: value for name, value in params.items() if name not in moved}
        return given | moved | {"optimizer": optimizers[0] | {"params": rest}}

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("has both warmup_epochs and warmup_steps. Remove one")
        if self.schedule == "milestones" and not self.milestones:
            raise ValueError("has schedule: milestones, and lists none. Add milestones: [30, 60]")
        if (self.min_lr or 0) >= self.lr:
            raise ValueError("has a min_lr that is not below lr. Lower it")
        return self

    @model_validator(mode="after")
    def _check_max_lr(self) -> Self:
        """Torch's schedulers with a `max_lr` overwrite the optimizer's learning rates."""
        if isinstance(self.schedule, str) or not self.schedule.torch_name:
            return self
        params = self.schedule.params
        rates = [None if self.lr == DEFAULT_LR else self.lr]
        rates += [each.lr for each in self.param_groups or ()]
        rates += [each.params.get("lr") for each in self.optimizer or ()]
        kept = (None, params.get("max_lr"), params.get("base_lr"))
        if "max_lr" in params and any(rate not in kept for rate in rates):
            raise ValueError("has an lr, which its schedule's max_lr would replace. Remove max_lr")
        return self

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.shuffle_block and (self.sample_weights or self.balance_by):
            raise ValueError(
                "draws single samples by weight, so it takes no shuffle_block. Remove it"
            )
        return self

    @model_validator(mode="after")
    def _check_monitor(self) -> Self:
        names = list(self.metrics or ())
        if taken := set(names).intersection(RESERVED_METRICS):
            raise ValueError(f"has a metric named {min(taken)}, as metrics.json does. Rename it")
        # A metric with several values has columns such as val_iou_0.
        if self.monitor and not any(f"{self.monitor}_".startswith(f"val_{n}_") for n in names):
            known = ", ".join([VAL_LOSS, *(f"val_{name}" for name in names)])
            raise ValueError(f"monitors {self.monitor}. Choose from {known}, or add it to metrics")
        if self.monitor and not self.mode:
            raise ValueError(
                f"monitors {self.monitor}. Add mode: max if higher is better, or else mode: min"
            )
        if not self.monitor and self.mode:
            raise ValueError("has mode: max, but monitors the loss. Set monitor to a metric")
        return self

    @field_validator("optimizer")
    @classmethod
    def _check_optimizers(cls, given: tuple[OptimizerSettings, ...] | None) -> Any:
        if given and not all(each.match for each in given[:-1]):
            raise ValueError("lists several. Give each but the last its parameters, under match")
        return given or None

    @field_validator(
        "drop_last", "param_groups", "min_lr", "warmup_epochs", "warmup_steps", "metrics"
    )
    @classmethod
    def _keep_what_is_off_out_of_the_key(cls, given: Any) -> Any:
        return given or None

    @field_validator("monitor")
    @classmethod
    def _as_a_column_of_the_history(cls, given: str | None, info: ValidationInfo) -> str | None:
        is_column = given not in (info.data.get("metrics") or ()) and str(given).startswith("val_")
        column = given if is_column or not given else f"val_{given}"
        return None if column == VAL_LOSS else column or None

    @field_validator("mode")
    @classmethod
    def _keep_the_losses_mode_out_of_the_key(cls, given: str | None, info: ValidationInfo) -> Any:
        return None if given == "min" and not info.data.get("monitor") else given

    @field_validator(*USED_BY)
    @classmethod
    def _keep_other_schedules_out_of_the_key(cls, given: Any, info: ValidationInfo) -> Any:
        """They are allowed, for a sweep over schedules, unless they seem meant for this one."""
        name, schedule = str(info.field_name), info.data.get("schedule")
        default = cls.model_fields[name].default
        if schedule in USED_BY[name] or given == default:
            return given
        if isinstance(schedule, SchedulerSettings) and name != "half_cycle_epochs":
            raise ValueError(f"has no effect on {schedule.name}. Use that scheduler's params")
        if name == "milestones" and schedule in ("cyclic", "step"):
            raise ValueError(f"has no effect on the {schedule} schedule. Add schedule: milestones")
        return default

    @field_validator("micro_batch_size")
    @classmethod
    def _keep_a_whole_batch_out_of_the_key(cls, size: int | None, info: ValidationInfo) -> Any:
        return size if size and size < info.data.get("batch_size", 0) else None

    @field_validator("shuffle_block")
    @classmethod
    def _keep_a_plain_shuffle_out_of_the_key(cls, block: int | None) -> int | None:
        return None if block == 1 else block

    @field_validator("init_weights")
    @classmethod
    def _keep_an_empty_choice_out_of_the_key(cls, given: InitWeights | None) -> Any:
        return None if given == InitWeights() else given

    @field_validator("node_copy", mode="before")
    @classmethod
    def _is_a_switch_or_a_place(cls, given: Any) -> Any:
        if not isinstance(given, bool) and not str(given).startswith(("/", "$", "~")):
            raise ValueError(f"must be true, false or a folder's whole path, not {given!r}")
        return given

    def samples_per_epoch(self, available: int) -> int:
        """How many of that many training samples an epoch uses."""
        return available - (available % self.batch_size if self.drop_last else 0)

    @property
    def stop_conditions(self) -> tuple[str, ...]:
        """The settings that only say when to stop, and so change no step."""
        if isinstance(self.schedule, str):
            depends_on_length = self.schedule in ("one_cycle", "cosine")
        else:
            depends_on_length = self.schedule.torch_name in (None, "OneCycleLR")
        return ("patience", "target") if depends_on_length else ("patience", "target", "epochs")

    @property
    def needs_validation(self) -> str | None:
        """The first setting that needs validation samples."""
        if "Plateau" in getattr(self.schedule, "name", "") or self.schedule == "plateau":
            return "schedule"
        names = ("patience", "target", "monitor")
        return next((name for name in names if getattr(self, name) is not None), None)

    @property
    def parent(self) -> str | None:
        """The experiment that `init_from` names. What cannot be a name is a file's path."""
        return self.init_from if re.fullmatch(NAME_PATTERN, self.init_from or "") else None
