"""Bad-pixel masks that are given in the config or in the data file."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.members import Files
from longhaul.prepare.fields import ArrayField, MaskRef, MembersField
from longhaul.prepare.stacks import Stack


@dataclass(frozen=True)
class DetectorMask:
    array: Array  # one image, or one for each frame
    bits: int | None = None  # the bits that flag a pixel; by default any nonzero value does
    marks_good: bool = False

    @property
    def is_one_image(self) -> bool:
        return math.prod(self.array.shape[:-2]) == 1

    def bad(self, start: int = 0, stop: int = 1) -> NDArray[np.bool_]:
        """Returns the bad pixels as (stop - start, rows, columns), or (1, …) for a static mask."""
        frames = (0, 1) if self.is_one_image else (start, stop)
        values = self.array.read(len(self.array.shape) - 2, *frames)
        if self.bits and values.dtype.kind in "iu":
            values = values.astype(np.int64) & self.bits
        return np.asarray((values != 0) != self.marks_good)


def masks_of(
    field: ArrayField | MembersField, stack: Stack, files: Files, where: str
) -> list[DetectorMask]:
    """Returns the mask that the field names, or else those that its file has for these frames."""
    masks = {}
    if isinstance(ref := field.mask, MaskRef):
        masks[files.describe(ref)] = DetectorMask(files.open(ref), None, ref.marks == "good")
    elif field.mask is None and stack.scan and stack.member:
        for path, bits in stack.scan.masks.items():
            masks[path] = DetectorMask(stack.member.open(path, files.where(field.file)), bits)
    frames = stack.array.shape
    for name, mask in masks.items():
        shape = mask.array.shape
        is_for_each = math.prod(shape) == math.prod(frames)
        if len(shape) < 2 or shape[-2:] != frames[-2:] or not (mask.is_one_image or is_for_each):
            raise LonghaulError(
                f"{where} has the shape {frames}, but its mask {name} has {shape}. Name one that "
                "fits, or set `mask: none`."
            )
        if (fraction := mask.bad().mean()) > 0.5 and not getattr(field.mask, "marks", None):
            raise LonghaulError(
                f"{where}: its mask {name} marks {fraction:.0%} of the pixels, so it may mark the "
                "good ones. Name it under `mask`, with `marks: good` or `marks: bad`."
            )
    return list(masks.values())


def combined_mask(masks: list[DetectorMask], start: int, stop: int) -> NDArray[np.bool_] | None:
    """Returns the union of the masks for those frames, or None if there are no masks."""
    marked = [mask.bad(start, stop) for mask in masks]
    return reduce(np.logical_or, marked) if marked else None


def apply_masks(values: NDArray[Any], masks: list[DetectorMask], start: int) -> NDArray[Any]:
    """Zeroes the bad pixels in `values`, the samples from `start` on.

    A sample may hold several images.
    """
    images = values.reshape(-1, *values.shape[-2:])
    first = start * (len(images) // len(values))
    bad = combined_mask(masks, first, first + len(images))
    return (
        values if bad is None else np.where(bad, images.dtype.type(0), images).reshape(values.shape)
    )
