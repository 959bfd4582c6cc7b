"""What a task's jobs ask for."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from longhaul.schema import Effect, Settings


class Resources(Settings):
    runtime: Annotated[PositiveInt, Effect.NONE] = 60  # minutes, for one allocation
    mem_mb: Annotated[PositiveInt, Effect.NONE] = 4000
    gpus: Annotated[NonNegativeInt, Effect.ROUNDING] = 0
    threads: Annotated[PositiveInt | None, Effect.ROUNDING] = None
