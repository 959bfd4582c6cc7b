"""Diagnoses wrong scan axes or scale from short trial reconstructions, and says how to fix them."""

from collections.abc import Mapping

import numpy as np

from longhaul.models.ptychonn.canvas import central
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    REVERSED,
    Orientation,
    format_orientation,
    reversal,
)
from longhaul.models.ptychonn.pie import Estimate
from longhaul.models.ptychonn.probes import brightness, refocused
from longhaul.models.ptychonn.search import Search

# Trials whose misfits are within this factor and margin of each other are tied.
TIE_FACTOR, TIE_MARGIN = 1.25, 0.02
# A trial with a higher misfit than this has failed.
FAILED_MISFIT = 0.75
SCALES = (0.7, 0.85, 1.18, 1.4)
# Another scale wins only if its misfits are below this factor of the current, on average by this.
BETTER_SCALE_FACTOR, BETTER_SCALE_MARGIN = 0.75, 0.0025
# If refinement stretches the positions by more than this, their scale was wrong.
MAX_STRETCH = 0.05
# The least fraction of a probe's intensity in the central 3/4 of its window. A flat probe has 0.56.
MIN_INSIDE_FRACTION = 0.7

CAUSES = (
    "a near-field scan; a wrong geometry, or a wrong `unit` or `axes` of the positions; a wrong "
    "probe or focus; faulty pixels that no `mask` covers; noise that is not from counting; "
    "too few counts, or too little overlap"
)


def best_orientations(misfits: Mapping[Orientation, float]) -> list[Orientation]:
    """Returns the orientations that may be right: the stated one, unless it is clearly worse."""
    best = min(misfits.values())
    tied = [each for each in misfits if misfits[each] <= TIE_FACTOR * best + TIE_MARGIN]
    return [AS_STATED] if AS_STATED in tied or best > FAILED_MISFIT else tied


def axes_problem(found: list[Orientation], *, has_probe: bool) -> str:
    """Returns the error message for when the best orientations do not include the stated one."""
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
        f"the positions' `axes` to give {' or '.join(map(format_orientation, found))}"
        + undecided
        * (len(found) > 1)
    )


def scale_problem(search: Search, estimate: Estimate, misfit: float) -> str | None:
    """Returns an error message if the probe overflows its window, or the positions' scale is off.

    Positions at the wrong scale can nearly fit, with a defocused probe and a magnified image.
    """
    intensity = brightness(estimate.probe)
    if (
        central(intensity, tuple(3 * n // 4 for n in intensity.shape)).sum()
        < MIN_INSIDE_FRACTION * intensity.sum()
    ):
        return (
            "the frames fit only a probe that overflows its window, as those of a near-field scan "
            "do. Only far-field scans can be imaged: check the geometry, and any bin step"
        )
    scale = _stretch(estimate)
    if abs(scale - 1) <= MAX_STRETCH:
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
    """Tries other scales.

    Each starts from the magnified estimate, or the narrowest scan would win.
    """
    scales, search = (1.0, *SCALES), search.starting_from(estimate.image, estimate.canvas)
    trials = {
        scale: search.magnified(scale).cross_validated(each)
        for scale, each in zip(scales, refocused(estimate.probe, scales), strict=True)
    }
    # At low dose, a wider scan fits its training frames better, and a narrower one the held-out.
    better = [
        scale
        for scale in SCALES
        if (gains := BETTER_SCALE_FACTOR * trials[1.0] - trials[scale]).min() >= 0
        and gains.mean() >= BETTER_SCALE_MARGIN
        and trials[scale].max() <= TIE_FACTOR * misfit
    ]
    return min(better, key=lambda scale: trials[scale].sum(), default=1.0)
