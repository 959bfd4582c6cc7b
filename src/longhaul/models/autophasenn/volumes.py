"""What the preparation steps for Bragg volumes share."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt

from longhaul.prepare.samples import DIFFRACTION, INTENSITY
from longhaul.prepare.step import UnfitError, describe

# Well below where float32 overflows and where NumPy refuses a mean.
LARGEST_MAGNITUDE = 1e18


def thrice(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,) * 3


# One number stands for all three axes.
Triple = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(thrice)]


def require_counts(volume: NDArray[Any]) -> None:
    require_volume(INTENSITY, volume.shape)
    if volume.dtype.kind == "c":
        raise UnfitError(
            f"{INTENSITY} is complex, but counts must be real. Call the field {DIFFRACTION}"
        )


def require_volume(field: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise UnfitError(
            f"a sample of {field} is {describe(shape)}, not a volume. Name a scan's frames "
            f"as the `members` of {INTENSITY}, or check `sample_axes`"
        )


def stacked(volumes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Volumes mostly come one at a time, and then need no copy."""
    return volumes[0][np.newaxis] if len(volumes) == 1 else np.stack(volumes)
