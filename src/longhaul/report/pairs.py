"""Saves some predicted images with their ground truth, for the report's ring correlation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.report.frc import MIN_SIDE_PX

FOUND, REFERENCE = "compared/predicted", "compared/reference"
MAX_SAMPLES, MAX_VALUES, MAX_CHANNELS = 32, 2**21, 4

# By target: one sample's prediction and ground truth.
Pairs = Mapping[str, tuple[NDArray[Any], NDArray[Any]]]


def keep_pairs(file: h5py.File, count: int, pairs_of: Callable[[int], Pairs]) -> None:
    """Saves pairs for samples spread evenly over `count`.

    Targets that are not images are skipped.
    """
    values = sum(truth.size for _, _, truth in _images(pairs_of(0)))
    if not values or "compared" in file:
        return
    rows = np.linspace(0, count - 1, min(count, MAX_SAMPLES, MAX_VALUES // values or 1))
    stacks: dict[str, list[NDArray[Any]]] = {}
    for row in np.rint(rows).astype(int).tolist():
        for name, found, truth in _images(pairs_of(row)):
            stacks.setdefault(f"{FOUND}/{name}", []).append(found)
            stacks.setdefault(f"{REFERENCE}/{name}", []).append(truth)
    file.update({name: np.array(stack, np.float32) for name, stack in stacks.items()})


def _images(pairs: Pairs) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Yields real 2D images: one for each channel, or amplitude and phase for a complex one."""
    for target, pair in pairs.items():
        found, truth = map(np.squeeze, pair)
        if truth.ndim not in (2, 3) or min(truth.shape[-2:]) < MIN_SIDE_PX:
            continue
        channels = {target: (found, truth)}
        if truth.ndim == 3:
            few = range(len(truth)) if len(truth) <= MAX_CHANNELS else ()
            channels = {f"{target}_{n}": (found[n], truth[n]) for n in few}
        for name, (a, b) in channels.items():
            if np.iscomplexobj(a) or np.iscomplexobj(b):
                yield f"{name}_amplitude", np.abs(a), np.abs(b)
                yield f"{name}_phase", np.angle(a), np.angle(b)
            else:
                yield name, a, b
