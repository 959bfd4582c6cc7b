"""Settings of inference. Planning reads these, so they import no torch."""

from typing import Annotated

from pydantic import PositiveInt

from longhaul.schema import Effect, Name, Settings


class InferSettings(Settings):
    # Each further dataset is a task of its own, so the list is in no key.
    datasets: Annotated[tuple[Name, ...], Effect.NONE] = ()
    batch_size: Annotated[PositiveInt, Effect.ROUNDING] = 32
    stitch_px: PositiveInt | None = None
    match_flux: bool = False
