"""Decides whether a scan's image can be trusted, and explains why not."""

from dataclasses import replace

import numpy as np

from longhaul.models.ptychonn import diagnosis
from longhaul.models.ptychonn.checking import TRUSTED_MISFIT, Check
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    ORIENTATIONS,
    UP_TO_REVERSAL,
    Orientation,
)
from longhaul.models.ptychonn.stitching import Picture

MAX_MISFIT = 0.5
OPPOSITE_CORRELATION = -0.2
# An image with half the true phase leaves only a quarter unexplained, so the misfit misses it. It
# is too faint if multiplying its phase by FAINT_BY cuts the misfit to FAINT_FACTOR.
FAINT_BY, FAINT_FACTOR = 1.5, 0.75


def rejection_reason(check: Check, *, is_new: bool) -> str | None:
    """Returns why the image is rejected, or None.

    A new scan also gets the checks that labels had.
    """
    limit, improved = check.settings.max_misfit or MAX_MISFIT, check.improved
    if (improved or check).misfit > limit:
        refined = f" ({check.refinement.misfit:.2f} refined)" if check.refinement else ""
        return (
            f"the picture does not explain the frames: the misfit is {check.misfit:.2f}{refined}, "
            f"and the limit is {limit:g}. {_cause(check)}"
        )
    if limit > MAX_MISFIT:
        # A user who raised the limit has already inspected the image.
        return None
    if improved and check.misfit > limit and _are_opposite(improved.picture, check.picture):
        return (
            "the frames show the opposite phase to the network's. The sample lay on the other "
            "side of focus than in training, or the labels follow another convention"
        )
    return _new_scan_problem(check) if is_new else None


def _new_scan_problem(check: Check) -> str | None:
    improved, stronger = (
        check.improved,
        replace(check.picture, phase=FAINT_BY * check.picture.phase),
    )
    if not improved and check.misfit_of(stronger) < FAINT_FACTOR * check.misfit:
        return (
            "the frames show a far stronger phase than the picture does, so the model has not "
            f"learnt such a sample. Train it on one{_or_refine(check)}"
        )
    # Refinement can explain half the variance with the wrong axes and a distorted probe.
    if check.misfit > TRUSTED_MISFIT and (problem := _axes_problem(check, _trials(check))):
        return problem
    estimate = improved.estimate if improved else check.start
    return diagnosis.scale_problem(check.search, estimate, (improved or check).misfit)


def _cause(check: Check) -> str:
    trials = _trials(check)
    if problem := _axes_problem(check, trials):
        return f"Cause: {problem}"
    if trials[AS_STATED] < MAX_MISFIT / 2:
        return (
            "The probe and the positions fit, so the model has not learnt such a sample, or so "
            f"few counts. Train it for longer, or on more{_or_refine(check)}"
        )
    return f"Likely causes: {diagnosis.CAUSES}"


def _trials(check: Check) -> dict[Orientation, float]:
    """Returns the misfit that each orientation reaches from a transparent object."""
    if not check.probes:
        return {each: check.search.without_probe(each).misfit for each in UP_TO_REVERSAL}
    return {
        each: min(check.search.with_probe(probe, each).misfit for probe in check.probes)
        for each in ORIENTATIONS
    }


def _axes_problem(check: Check, trials: dict[Orientation, float]) -> str | None:
    leaders, has_probe = diagnosis.best_orientations(trials), bool(check.probes)
    return None if leaders == [AS_STATED] else diagnosis.axes_problem(leaders, has_probe=has_probe)


def _are_opposite(one: Picture, other: Picture) -> bool:
    ours, theirs = (x.phase[one.known] - x.phase[one.known].mean() for x in (one, other))
    lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return bool(ours @ theirs < OPPOSITE_CORRELATION * lengths)


def _or_refine(check: Check) -> str:
    return "" if check.settings.refine else ", or set infer.refine"
