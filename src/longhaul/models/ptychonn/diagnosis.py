"""What short trials say of a scan's axes and scale, in words that name the cure."""

from collections.abc import Mapping

import numpy as np

from longhaul.models.ptychonn.canvas import central
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    REVERSED,
    Orientation,
    in_words,
    reversal,
)
from longhaul.models.ptychonn.pie import Estimate
from longhaul.models.ptychonn.probes import brightness, refocused
from longhaul.models.ptychonn.search import Search

# Trials whose misfits are within this factor and this much of each other cannot be told apart.
TIE_FACTOR, TIE_MARGIN = 1.25, 0.02
# A trial that leaves more than this unexplained has found nothing.
HOPELESS = 0.75
SCALES = (0.7, 0.85, 1.18, 1.4)
# Another scale has to leave this share of the misfit or less, and to gain this much.
BETTER_SCALE_FACTOR, BETTER_SCALE_MARGIN = 0.75, 0.0025
# Refined positions that are stretched by more than this began at the wrong scale.
MOST_STRETCH = 0.05
# Of a probe's light, within the middle three quarters of its window. An even one has 0.56 there.
LEAST_INSIDE = 0.7

CAUSES = (
    "a near-field scan; a wrong geometry, or a wrong `unit` or `axes` of the positions; a wrong "
    "probe or focus; faulty pixels that no `mask` covers; noise that is not from counting; "
    "too few counts, or too little overlap"
)


def leaders(misfits: Mapping[Orientation, float]) -> list[Orientation]:
    """The orientations that may be right. That is the stated one, unless it is clearly not."""
    best = min(misfits.values())
    tied = [each for each in misfits if misfits[each] <= TIE_FACTOR * best + TIE_MARGIN]
    return [AS_STATED] if AS_STATED in tied or best > HOPELESS else tied


def about_axes(found: list[Orientation], *, has_probe: bool) -> str:
    """For leaders that are not the stated orientation."""
    if found == [REVERSED]:
        return (
            "the frames fit the probe only with both of the scan's axes reversed. Either the "
            "sample lay on the other side of focus from that probe, or both signs in the "
            "positions' `axes` are wrong"
        )
    if not has_probe:
        found = [each for one in found for each in (one, reversal(one))]
    undecided = (
        ", which frames cannot tell apart. If the phase then has the wrong sign, take the other"
    )
    return (
        "the frames do not fit the positions as the (row, column) that they are stated to be. Set "
        f"the positions' `axes` to give {' or '.join(map(in_words, found))}"
        + undecided
        * (len(found) > 1)
    )


def about_scale(search: Search, estimate: Estimate, misfit: float) -> str | None:
    """Positions of the wrong scale nearly fit, with a defocus and a picture of the wrong scale."""
    light = brightness(estimate.probe)
    if central(light, tuple(3 * n // 4 for n in light.shape)).sum() < LEAST_INSIDE * light.sum():
        return (
            "the frames fit only a probe that overflows its window, as those of a near-field scan "
            "do. Only far-field scans can be imaged: check the geometry, and any bin step"
        )
    scale = _stretch(estimate)
    if abs(scale - 1) <= MOST_STRETCH:
        is_in_doubt = misfit > BETTER_SCALE_MARGIN
        scale = _best_scale(search.at(estimate.positions), estimate, misfit) if is_in_doubt else 1
    if scale == 1:
        return None
    return (
        f"the frames fit far better with the positions about {scale:.2f} times as far apart. Check "
        "the geometry and the positions' `unit`, and that this is no near-field scan"
    )


def _stretch(estimate: Estimate) -> float:
    refined, stated = (x - x.mean(axis=0) for x in (estimate.positions, estimate.first_positions))
    return float(np.vdot(refined, refined) / np.vdot(refined, stated)) if stated.any() else 1.0


def _best_scale(search: Search, estimate: Estimate, misfit: float) -> float:
    """Each trial starts from the estimate, magnified. From nothing, a narrow scan would win."""
    scales, search = (1.0, *SCALES), search.starting_from(estimate.image, estimate.canvas)
    trials = {
        scale: search.magnified(scale).cross_validated(each)
        for scale, each in zip(scales, refocused(estimate.probe, scales), strict=True)
    }
    # At a low dose, a wider scan fits its own frames better, and a narrower one the others.
    better = [
        scale
        for scale in SCALES
        if all(trials[scale] <= BETTER_SCALE_FACTOR * trials[1.0] - BETTER_SCALE_MARGIN)
        and trials[scale].max() <= TIE_FACTOR * misfit
    ]
    return min(better, key=lambda scale: trials[scale].sum(), default=1.0)
