"""Validates a value that the user's code returns for one field of one sample."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.usercode.running import kind_of


def as_numbers(value: Any, where: str, *, may_be_empty: bool = False) -> NDArray[Any]:
    """Returns a finite numeric array. It is a copy, since the code may reuse its buffer.

    `where` names the code, field and sample in errors.
    """
    try:
        values = np.array(value.numpy(force=True) if hasattr(value, "detach") else value, order="C")
    except (TypeError, ValueError):
        values = np.array(None)
    if values.dtype.kind not in "biufc":
        raise LonghaulError(
            f"{where} is {kind_of(value)}. Return a number, or an array of numbers."
        )
    if not (values.size or may_be_empty):
        raise LonghaulError(f"{where} is an empty array. Return some numbers.")
    if values.dtype.kind in "fc" and not np.isfinite(values).all():
        raise LonghaulError(f"{where} holds NaN or infinity. Replace those values.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def describe_array(values: Any) -> str:
    """Formats an array's or tensor's shape and dtype, such as `64×64 float32`."""
    if isinstance(values, str):
        return "text"
    dtype = str(values.dtype).removeprefix("torch.")
    return f"{'×'.join(map(str, values.shape)) or 'one'} {dtype}"
