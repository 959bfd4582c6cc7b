"""Keeping some of a model's images beside their references, for the report to correlate."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.report.frc import LEAST_PX

FOUND, REFERENCE = "compared/predicted", "compared/reference"
MOST_SAMPLES, MOST_VALUES, MOST_CHANNELS = 32, 2**21, 4

# By target: what was predicted for one sample, and its truth.
Pairs = Mapping[str, tuple[NDArray[Any], NDArray[Any]]]


def keep_pairs(file: h5py.File, count: int, pairs_of: Callable[[int], Pairs]) -> None:
    """Of samples spread evenly over `count`. Targets that are no images are left out."""
    values = sum(truth.size for _, _, truth in _images(pairs_of(0)))
    if not values or "compared" in file:
        return
    rows = np.linspace(0, count - 1, min(count, MOST_SAMPLES, MOST_VALUES // values or 1))
    stacks: dict[str, list[NDArray[Any]]] = {}
    for row in np.rint(rows).astype(int).tolist():
        for name, found, truth in _images(pairs_of(row)):
            stacks.setdefault(f"{FOUND}/{name}", []).append(found)
            stacks.setdefault(f"{REFERENCE}/{name}", []).append(truth)
    file.update({name: np.array(stack, np.float32) for name, stack in stacks.items()})


def _images(pairs: Pairs) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Real and flat: a channel is an image, and a complex one is two."""
    for target, pair in pairs.items():
        found, truth = map(np.squeeze, pair)
        if truth.ndim not in (2, 3) or min(truth.shape[-2:]) < LEAST_PX:
            continue
        channels = {target: (found, truth)}
        if truth.ndim == 3:
            few = range(len(truth)) if len(truth) <= MOST_CHANNELS else ()
            channels = {f"{target}_{n}": (found[n], truth[n]) for n in few}
        for name, (a, b) in channels.items():
            if np.iscomplexobj(a) or np.iscomplexobj(b):
                yield f"{name}_amplitude", np.abs(a), np.abs(b)
                yield f"{name}_phase", np.angle(a), np.angle(b)
            else:
                yield name, a, b
