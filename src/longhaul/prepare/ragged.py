"""Fields whose size differs between samples, such as a graph's nodes, made by a user's code."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, NonNegativeInt

from longhaul.errors import LonghaulError
from longhaul.schema import Name
from longhaul.usercode.values import describe_array

Axes = Annotated[
    tuple[NonNegativeInt, ...],
    BeforeValidator(lambda given: [given] if type(given) is int else given),
    AfterValidator(lambda axes: tuple(sorted(set(axes)))),
]
# The setting `ragged`: by field, the axis or axes whose size varies.
RaggedAxes = Annotated[dict[Name, Axes] | None, AfterValidator(lambda given: given or None)]


def declared_shape(values: NDArray[Any], axes: Sequence[int], where: str) -> tuple[Any, ...]:
    """A sample's shape, with None for those axes. `where` names the sample in errors."""
    if max(axes, default=-1) >= values.ndim:
        raise LonghaulError(
            f"{where} is {describe_array(values)}, which has no axis {max(axes)} to vary. "
            "Correct its entry under `ragged`; axes count from 0."
        )
    return tuple(None if axis in axes else size for axis, size in enumerate(values.shape))


def require_same_form(
    field: str, values: NDArray[Any], first: NDArray[Any], axes: Sequence[int], where: str
) -> None:
    """Two samples' values may differ only in the size of `axes`."""
    shape = declared_shape(first, axes, where)
    if (values.dtype, values.ndim) != (first.dtype, first.ndim):
        fix = "Give all samples one type and number of axes"
    elif declared_shape(values, axes, where) != shape:
        varying = [n for n, size in enumerate(values.shape) if size != shape[n]]
        setting = f"ragged: {{{field}: {varying if varying[1:] else varying[0]}}}"
        fix = f"Give all samples one shape or, if they are meant to differ, add `{setting}`"
    else:
        return
    raise LonghaulError(
        f"{where} is {describe_array(values)}, and another sample's is "
        f"{describe_array(first)}. {fix}."
    )


def batched(samples: Sequence[NDArray[Any]], axes: Sequence[int]) -> Any:
    """One field of some samples as a batch: an array or, if any axes vary, a `Ragged`."""
    if not axes:
        return np.stack(samples)
    # Imported late, because it loads h5py, and planning imports this module.
    from longhaul.shards.ragged import Ragged, offsets_of

    return Ragged(
        np.concatenate([each.ravel() for each in samples]),
        offsets_of([each.size for each in samples]),
        np.array([each.shape for each in samples], np.int64),
        field_shape=declared_shape(samples[0], axes, ""),
    )


def varying_axes(shape: Sequence[int | None] | None) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape or ()) if size is None)


def is_dense(batch: Mapping[str, Any], field: str) -> bool:
    """Whether the batch holds that field as one array of numbers."""
    return isinstance(batch[field], np.ndarray) and batch[field].dtype.kind in "biufc"
