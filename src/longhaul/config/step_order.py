"""Which steps may follow which."""

from longhaul.models.ptychonn.steps import Patches, Reconstruct, Synthesise
from longhaul.prepare.images import Bin, Resize
from longhaul.prepare.samples import LABELS, POSITIONS
from longhaul.prepare.step import Step


def with_implied_reconstruct(steps: tuple[Step, ...], *, has_labels: bool) -> tuple[Step, ...]:
    """Synthesis from given labels needs their probe, which a reconstruct step fits or finds."""
    first = next((step for step in steps if isinstance(step, Patches | Synthesise)), None)
    adding = [step for step in steps if isinstance(step, Synthesise)]
    image = first.image if isinstance(first, Patches) else LABELS if has_labels else None
    if not (first and adding and image) or any(isinstance(step, Reconstruct) for step in steps):
        return steps
    probe, *others = dict.fromkeys(ref for step in adding for ref in step.arrays()) or [None]
    if others:
        raise ValueError("names two probes for labels that had one. Keep one")
    place = steps.index(first)
    rest = (s.model_copy(update={"probe": None}) if s in adding else s for s in steps[place:])
    return *steps[:place], Reconstruct.model_validate({"probe": probe, "image": image}), *rest


def order_fault(stored: tuple[Step, ...], while_loading: tuple[Step, ...] = ()) -> str | None:
    for step in stored:
        if step.varies_by_epoch:
            return (
                f"has fresh noise in its {step.step} step, but stored samples cannot change. Move "
                "the step to an experiment's while_loading"
            )
    steps = (*stored, *while_loading)
    faults = (_step_fault(step, steps[:index]) for index, step in enumerate(steps))
    return next(filter(None, faults), None)


def _step_fault(step: Step, before: tuple[Step, ...]) -> str | None:
    reconstructs = [n for n, earlier in enumerate(before) if isinstance(earlier, Reconstruct)]
    if isinstance(step, Reconstruct) and reconstructs:
        return "has two reconstruct steps. Keep one"
    if isinstance(step, Synthesise) and not (step.arrays() or reconstructs):
        return (
            "has a synthesise step with no reconstruct step before it. Add one, and patches; or "
            "give it a probe, to train on random objects"
        )
    if step.tasks() and not reconstructs:
        return f"has a {step.step} step with no reconstruct step before it. Add one"
    if (
        step.tasks()
        and any(POSITIONS in earlier.writes for earlier in before)
        and not isinstance(step, Synthesise)
    ):
        return (
            "changes its positions before its labels are cut, but the reconstruction takes those "
            "of the file. Use the field's axes and unit instead"
        )
    is_cut = any(isinstance(earlier, Patches) for earlier in before)
    if is_cut and isinstance(step, Bin | Resize) and step.field == LABELS:
        return (
            f"has a {step.step} step on labels that were cut in the pixels of the positions, so "
            "they would not stitch. Set the size of the patches instead"
        )
    if any(isinstance(s, Synthesise) and s.probe for s in (*before, step)):
        labelling = [s for s in (*before, step) if isinstance(s, Patches | Synthesise)]
        if len(labelling) > 1:
            return (
                f"synthesises from a probe alone, so it takes no other {step.step} step. To learn "
                "from the scan, move the probe to its reconstruct step"
            )
    elif isinstance(step, Synthesise):
        return _synthesis_fault(step, *before[reconstructs[0] :])
    return None


def _synthesis_fault(step: Synthesise, reconstruct: Step, *between: Step) -> str | None:
    assert isinstance(reconstruct, Reconstruct)
    if step.size:
        return "has a size in its synthesise step, which the labels decide. Remove it"
    is_of_its_image = all(
        isinstance(s, Synthesise)
        or (isinstance(s, Patches) and s.image in (None, reconstruct.image))
        for s in between
    )
    if not is_of_its_image or not (between or reconstruct.image == LABELS):
        return "must list reconstruct, patches and synthesise next to each other, in that order"
    return None
