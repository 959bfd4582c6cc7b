"""Taking what the user's code returns as one sample's value of a field."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.own.running import kind_of


def as_numbers(value: Any, where: str) -> NDArray[Any]:
    """A copy, since the code may use its array again. `where` names the code, field and sample."""
    try:
        values = np.array(value.numpy(force=True) if hasattr(value, "detach") else value, order="C")
    except (TypeError, ValueError):
        values = np.array(None)
    if values.dtype.kind not in "biufc":
        raise LonghaulError(
            f"{where} is {kind_of(value)}. Return a number, or an array of numbers."
        )
    if not values.size:
        raise LonghaulError(f"{where} is an empty array. Return some numbers.")
    if values.dtype.kind in "fc" and not np.isfinite(values).all():
        raise LonghaulError(f"{where} holds NaN or infinity. Replace those values.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def require_alike(values: NDArray[Any], first: NDArray[Any], where: str) -> None:
    if (values.shape, values.dtype) != (first.shape, first.dtype):
        raise LonghaulError(
            f"{where} is {in_words(values)}, and another sample's is {in_words(first)}. Give all "
            "samples one shape and type."
        )


def in_words(values: Any) -> str:
    """Of an array or a tensor."""
    dtype = str(values.dtype).removeprefix("torch.")
    return f"{'×'.join(map(str, values.shape)) or 'one'} {dtype}"
