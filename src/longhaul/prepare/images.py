"""Built-in steps that transform one field. Image steps work on its last two axes."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt, model_validator

from longhaul.prepare.resampling import resize, working_dtype
from longhaul.prepare.samples import VOLUMES, Shape
from longhaul.prepare.step import FieldStep, UnfitError, describe
from longhaul.schema import Pair

# A resampled pixel is valid if at least this fraction of its input was. It is then rescaled to make
# up for the rest.
MIN_VALID_FRACTION = 0.9


class ImageStep(FieldStep):
    """A linear image step. Applying it to the mask gives each new pixel's valid fraction."""

    def apply_to_frames(
        self, frames: NDArray[Any], valid: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        frames = self.apply(frames)
        if valid.all():
            return frames, np.ones(frames.shape, bool)
        missing = self.apply(~valid)
        if missing.dtype == bool:
            return frames, ~missing
        fractions = 1 - missing / self.apply(np.ones_like(valid[:1]))
        valid = fractions >= MIN_VALID_FRACTION
        return np.divide(frames, fractions, out=np.zeros_like(frames), where=valid), valid

    def image_after(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns

    def fixed_size(self) -> tuple[int, int] | None:
        """Returns the output size, if it does not depend on the input."""
        return None

    def shape_after(self, shape: Shape) -> Shape:
        if shape is None:
            return self.fixed_size()
        if len(shape) < 2:
            raise UnfitError(f"a sample of {self.field} is {describe(shape)}. Name an image field")
        return (*shape[:-2], *self.image_after(*shape[-2:]))


class Crop(ImageStep):
    """Keeps `size` pixels around `centre`, or cuts `margin` pixels from each edge."""

    step: Literal["crop"] = "crop"
    size: Pair | None = None
    centre: tuple[NonNegativeInt, NonNegativeInt] | None = None
    margin: PositiveInt | None = None

    @model_validator(mode="after")
    def _size_or_margin(self) -> Self:
        if (self.size is None) == (self.margin is None) or (self.margin and self.centre):
            raise ValueError("takes either size (with a centre, if you like) or margin")
        return self

    def fixed_size(self) -> tuple[int, int] | None:
        return self.size

    def image_after(self, rows: int, columns: int) -> tuple[int, int]:
        down, across = self._window(rows, columns)
        return down.stop - down.start, across.stop - across.start

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        down, across = self._window(*values.shape[-2:])
        return values[..., down, across]

    def _window(self, *image: int) -> list[slice]:
        size = self.size or [n - 2 * (self.margin or 0) for n in image]
        centre = self.centre or [n // 2 for n in image]
        window = [slice(c - s // 2, c - s // 2 + s) for c, s in zip(centre, size, strict=True)]
        if not all(0 <= w.start < w.stop <= n for w, n in zip(window, image, strict=True)):
            raise UnfitError(
                f"that crop does not fit in {self.field} of {describe(image)}. Change its "
                "size, centre or margin"
            )
        return window


class Bin(ImageStep):
    """Sums blocks of pixels, which preserves the total counts."""

    step: Literal["bin"] = "bin"
    factor: Pair

    def image_after(self, rows: int, columns: int) -> tuple[int, int]:
        if rows % self.factor[0] or columns % self.factor[1]:
            raise UnfitError(
                f"{self.field} of {rows}×{columns} do not divide by {describe(self.factor)}. "
                "Crop them first, or change the factor"
            )
        return rows // self.factor[0], columns // self.factor[1]

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        down, across = self.factor
        shape = (*values.shape[:-2], *self.image_after(*values.shape[-2:]))
        total = np.zeros(shape, working_dtype(values.dtype))
        for row, column in np.ndindex(down, across):
            total += values[..., row::down, column::across]
        return total


class Resize(ImageStep):
    """Resamples bilinearly with anti-aliasing, preserving the range of the values."""

    step: Literal["resize"] = "resize"
    size: Pair

    def fixed_size(self) -> tuple[int, int]:
        return self.size

    def image_after(self, rows: int, columns: int) -> tuple[int, int]:
        return self.size

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return resize(values, self.size)


class FftShift(ImageStep):
    """Moves the zero frequency of an image or volume from the corner to the centre."""

    step: Literal["fftshift"] = "fftshift"

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.fft.fftshift(values, (-3, -2, -1) if self.field in VOLUMES else (-2, -1))


class Threshold(FieldStep):
    """Zeroes values under `below` or over `above`. Complex values are compared by modulus."""

    step: Literal["threshold"] = "threshold"
    below: float | None = None
    above: float | None = None

    @model_validator(mode="after")
    def _leaves_a_range(self) -> Self:
        low, high = self._limits()
        if low > high or (self.below is None and self.above is None):
            raise ValueError("takes below, above, or both with below less than above")
        return self

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        level, (low, high) = np.abs(values) if values.dtype.kind == "c" else values, self._limits()
        return np.where((level < low) | (level > high), values.dtype.type(0), values)

    def apply_to_frames(
        self, frames: NDArray[Any], valid: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Pixels over `above` become missing data. Those under `below` are valid zeros."""
        return self.apply(frames), valid if self.above is None else valid & (frames <= self.above)

    def _limits(self) -> tuple[float, float]:
        return (
            -np.inf if self.below is None else self.below,
            np.inf if self.above is None else self.above,
        )


DtypeName = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip


class Cast(FieldStep):
    """Converts to another dtype, rounding if needed. A value outside its range is an error."""

    step: Literal["cast"] = "cast"
    dtype: DtypeName

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        dtype = np.dtype(self.dtype)
        if values.dtype.kind == "c" and dtype.kind != "c":
            raise UnfitError(f"{self.field} are complex, and {dtype} is not. Pick a complex type")
        if dtype.kind in "iu" and values.dtype.kind == "f":
            values = np.rint(values)
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
            for extreme in (part.min().item(), part.max().item()):
                if not int(limits.min) <= extreme <= int(limits.max):
                    raise UnfitError(
                        f"{self.field} hold {extreme:g}, which {dtype} cannot. Pick a wider type"
                    )
        return values.astype(dtype)
