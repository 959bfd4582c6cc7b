"""Recognises a rocking curve, and suggests the steps that it needs."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from longhaul.cli.inspecting.items import Item
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.prepare.fields import ArrayField, MembersField
from longhaul.prepare.stacks import open_stack

MIN_FRAMES, FRAMES_READ = 16, 32
# The least ratios of the brightest frame's counts to those at either end, and its peak to its mean.
OVER_ENDS, OVER_MEAN = 5, 20
CORRECTIONS = {"dark": "dark", "white": "white|flat"}


def is_rocking_curve(source: dict[str, Any], files: Files) -> bool:
    """Returns whether one spot in these frames brightens and then fades."""
    field = (MembersField if "members" in source else ArrayField)(**source)
    try:
        stack = open_stack(field, files, 2, "").array
        if len(stack.shape) != 3 or stack.shape[0] < MIN_FRAMES or stack.dtype.kind == "c":
            return False
        chosen = np.unique(np.linspace(0, stack.shape[0] - 1, FRAMES_READ).astype(int)).tolist()
        frames = np.concatenate([stack.read(1, n, n + 1) for n in chosen]).astype(np.float32)
    except LonghaulError:
        return False
    # Subtract constant pixels, which are sentinel values or an offset.
    frames = np.nan_to_num(frames, posinf=0).clip(min=0)
    frames -= frames.min(axis=0)
    sums = frames.sum(axis=(1, 2))
    brightest = frames[sums.argmax()]
    fades = sums.max() > OVER_ENDS * max(sums[0], sums[-1])
    return bool(fades and brightest.max() > OVER_MEAN * brightest.mean())


def steps_for(items: list[Item], file: str) -> list[Any]:
    singles = [item.names[0] for item in items if not item.pattern and item.arrays]
    corrections = {
        key: {"file": file, "member": name}
        for key, pattern in CORRECTIONS.items()
        for name in singles
        if re.search(pattern, name, re.IGNORECASE)
    }
    return [{"flat_field": corrections}, "centre"] if corrections else ["centre"]


def advice() -> Iterator[str]:
    yield "It looks like a rocking curve. crystals.md shows the dark and white fields, their"
    yield "`corner`, and the `geometry` that gives voxel sizes, displacement and strain."
