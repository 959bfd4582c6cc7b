"""Reads a user-supplied probe or object: a plain array, or another program's reconstruction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.formats.arrays import Array
from longhaul.formats.members import ArrayRef, Files
from longhaul.formats.products import Product, open_product
from longhaul.prepare.geometry import RELATIVE_TOLERANCE, Geometry
from longhaul.prepare.origin import GEOMETRY_TOLERANCE
from longhaul.prepare.step import UnfitError, describe

# A longer stack is frames, or has its axes in another order.
MAX_MODES = 32


@dataclass(frozen=True)
class PlacedImage:
    values: NDArray[Any]  # (rows, columns)
    # The position of pixel [0, 0], as (row, column) in pixels. It may be fractional.
    origin: tuple[float, float] = (0.0, 0.0)
    pixel_size_m: float | None = None  # if the file states it, and the pixels are square


def probe_shape(ref: ArrayRef, files: Files) -> tuple[int, ...] | None:
    """Returns (rows, columns), or None if the file is not available yet."""
    return _probe(ref, files)[0].shape[-2:] if ref.file in files.members else None


def read_probe(ref: ArrayRef, files: Files) -> NDArray[np.complex64]:
    """Returns complex64 (modes, rows, columns).

    Of a probe that varies (OPR), the main component.
    """
    array, product = _probe(ref, files)
    values = _upright(array.read_all(), product)
    modes = np.array(values.reshape(-1, *(1, *values.shape)[-3:])[0], np.complex64)
    _require_signal(modes, ref, files)
    return modes


def object_shape(ref: ArrayRef, files: Files) -> tuple[int, ...] | None:
    """Returns (rows, columns), or None if the file is not available yet."""
    return _object(ref, files)[0].shape[-2:] if ref.file in files.members else None


def read_object(ref: ArrayRef, files: Files) -> PlacedImage:
    """Reads an object in its stored dtype. A multislice object's slices are multiplied."""
    array, product = _object(ref, files)
    slices = _upright(array.read_all(), product).reshape(-1, *array.shape[-2:])
    values = slices[0] if len(slices) == 1 else slices.prod(axis=0, dtype=slices.dtype)
    _require_signal(values, ref, files)
    if product is None or product.pixel_m is None:
        return PlacedImage(values)
    is_square = math.isclose(*product.pixel_m, rel_tol=RELATIVE_TOLERANCE)
    return PlacedImage(values, product.origin, product.pixel_m[0] if is_square else None)


def require_same_pixels(image: ArrayRef, files: Files, positions: Geometry | None) -> None:
    """Raises if the image's pixel size differs from the one that the positions were converted
    to."""
    product, theirs = _object(image, files)[1], positions and positions.pixel_size_m
    for ours in (product and theirs and product.pixel_m) or ():
        if theirs and not math.isclose(ours, theirs, rel_tol=GEOMETRY_TOLERANCE):
            raise UnfitError(
                f"the image has pixels of {ours:g} m, and the positions are in pixels of "
                f"{theirs:g} m. Take the positions from the image's file, or correct the geometry"
            )


def _probe(ref: ArrayRef, files: Files) -> tuple[Array, Product | None]:
    """Opens a probe as (…, OPR modes, modes, rows, columns).

    Only the last two axes are required.
    """
    product = open_product(ref, files)
    # A file that holds nothing but one image needs no `array`, even if it is CXI.
    array = (product and product.probe) or files.open(ref)
    stored = array.shape
    if array.is_matlab and math.prod(stored[:2]) > math.prod(stored[-2:]):
        array = array.transposed((*range(len(stored) - 1, 1, -1), 0, 1))
    stack = array.shape[:-2]
    is_stack = math.prod(stack) > 1
    if (
        len(stored) < 2
        or 0 in stored
        or math.prod(stack[:-2]) > 1
        or max(stack, default=1) > MAX_MODES
        or (is_stack and array.dtype.kind not in "fc")
    ):
        raise UnfitError(
            f"{files.describe(ref)} is {describe(stored)} {array.dtype}. Name a single image, or "
            f"up to {MAX_MODES} complex modes, as modes×rows×columns"
        )
    return array, product


def _object(ref: ArrayRef, files: Files) -> tuple[Array, Product | None]:
    product = open_product(ref, files)
    if product and not product.object:
        raise UnfitError(
            f"{files.describe(ref)} has no single object where {product.program} puts one. Name "
            "it with `array`. `longhaul inspect` lists what the file holds"
        )
    array = (product and product.object) or files.open(ref)
    shape = array.shape
    if len(shape) < 2 or not (math.prod(shape[:-2]) == 1 or (product and product.has_slices)):
        raise UnfitError(f"{files.describe(ref)} is {describe(shape)}. Name a single image")
    return array, product


def _upright(values: NDArray[Any], product: Product | None) -> NDArray[Any]:
    is_upside_down = product and product.is_upside_down
    return np.ascontiguousarray(values[..., ::-1, :]) if is_upside_down else values


def _require_signal(values: NDArray[Any], ref: ArrayRef, files: Files) -> None:
    if not (np.isfinite(values).all() and values.any()):
        raise UnfitError(f"{files.describe(ref)} is all zero, or holds NaN. Name another array")
