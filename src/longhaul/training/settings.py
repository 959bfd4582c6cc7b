"""Settings of a training. Planning reads these, so they import no torch."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from longhaul.schema import Effect, Settings

DeviceName = Literal["auto", "cpu", "cuda"]


class TrainSettings(Settings):
    epochs: PositiveInt = 60
    batch_size: PositiveInt = 64
    lr: PositiveFloat = 1e-3
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    schedule: Literal["cyclic", "one_cycle", "constant"] = "cyclic"
    half_cycle_epochs: PositiveFloat = 6.0
    checkpoint_every_s: Annotated[NonNegativeFloat, Effect.NONE] = 300.0
    device: Annotated[DeviceName, Effect.ROUNDING] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _keep_an_unused_cycle_out_of_the_key(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("schedule", "cyclic") != "cyclic":
            return {name: value for name, value in given.items() if name != "half_cycle_epochs"}
        return given
