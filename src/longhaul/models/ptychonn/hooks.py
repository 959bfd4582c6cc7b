"""How ptychography's steps fit together in a dataset, and what they add to its records."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from longhaul.formats.members import Files
from longhaul.formats.units import METRES
from longhaul.models.hooks import ByPosition, DatasetConfig, DatasetHooks
from longhaul.models.ptychonn.given import read_probe, require_same_pixels
from longhaul.models.ptychonn.orientations import AS_STATED
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.steps import (
    RECONSTRUCTION,
    Patches,
    Reconstruct,
    Synthesise,
    before_reconstruct,
    is_from_probe,
)
from longhaul.prepare.images import Bin, Crop, Resize
from longhaul.prepare.origin import Origin
from longhaul.prepare.packed import PackedArray
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS, Samples
from longhaul.prepare.splits import Mask, require_labels
from longhaul.prepare.step import Context, Step, shapes_after, step_errors

if TYPE_CHECKING:
    from longhaul.models.request import Request
    from longhaul.shards import Dataset


class ScanHooks(DatasetHooks):
    def complete_steps(self, steps: tuple[Step, ...], fields: Collection[str]) -> tuple[Step, ...]:
        return _with_implied_reconstruct(steps, has_labels=LABELS in fields)

    def order_fault(self, steps: tuple[Step, ...]) -> str | None:
        faults = (_step_fault(step, steps[:index]) for index, step in enumerate(steps))
        return next(filter(None, faults), None)

    def dataset_fault(self, dataset: DatasetConfig) -> str | None:
        split, geometry = dataset.split, dataset.geometry
        if (
            any(map(is_from_probe, dataset.prepare))
            and split
            and (split.by != "random" or split.test)
        ):
            return (
                "synthesises from a probe alone, so its samples have no places, and its whole scan "
                "is held out. Remove split, or make it random with `test: 0`"
            )
        has_lengths = getattr(dataset.fields.get(POSITIONS), "unit", None) in METRES
        is_derived = geometry.distance_m and not (geometry.pixel_size_m or has_lengths)
        before = before_reconstruct(dataset.prepare)
        is_cropped = any(isinstance(step, Crop) and step.field == FRAMES for step in before)
        if _reconstruct_in(dataset) and is_derived and is_cropped:
            return (
                "crops its frames before it reconstructs, which changes the object's pixel size. "
                "State it, as geometry.pixel_size_m"
            )
        return None

    def check_samples(
        self, dataset: DatasetConfig, files: Files, samples: Samples, splits: dict[str, Mask]
    ) -> None:
        patches = [step for step in dataset.prepare if isinstance(step, Patches)]
        for step in patches:
            if step.image and step.image.file in files.members:
                with step_errors(files, step):
                    require_same_pixels(step.image, files, samples.geometry)
        reconstruct = _reconstruct_in(dataset)
        positions = samples.positions() if reconstruct else None
        if reconstruct is None or positions is None or FRAMES not in samples.shapes:
            return
        with step_errors(files, reconstruct):
            chosen = reconstruct.chooses(positions)
        before = before_reconstruct(dataset.prepare)
        frame = shapes_after(before, dict(samples.shapes), files)[FRAMES]
        for step in patches:
            if not step.image:
                require_labels(files.dataset, splits, chosen)
                with step_errors(files, step):
                    step.check_within(frame)

    def complete_origin(self, origin: Origin, steps: tuple[Step, ...], context: Context) -> Origin:
        """Record the probe, and how the reconstruction has reoriented the positions."""
        if RECONSTRUCTION in context.tasks:
            found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)
            corrected = None if found.orientation == AS_STATED else found.orientation
            update = {"probes": (PackedArray.of(found.probe),), "orientation": corrected}
            return origin.model_copy(update=update)
        given = [ref for step in filter(is_from_probe, steps) for ref in step.arrays()]
        probes = tuple(PackedArray.of(read_probe(ref, context.files)) for ref in given)
        return origin.model_copy(update={"probes": probes}) if probes else origin

    def held_out_labels(
        self, request: "Request[Any]", fields: Collection[str]
    ) -> ByPosition | None:
        from longhaul.models.ptychonn import held_out  # It imports torch.

        return held_out.from_reference(request, fields)

    def unseen_pixels(self, request: "Request[Any]", test: "Dataset") -> ByPosition | None:
        from longhaul.models.ptychonn import held_out

        return held_out.unseen_pixels(request, test)


def _reconstruct_in(dataset: DatasetConfig) -> Reconstruct | None:
    return next((step for step in dataset.prepare if isinstance(step, Reconstruct)), None)


def _with_implied_reconstruct(steps: tuple[Step, ...], *, has_labels: bool) -> tuple[Step, ...]:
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


def _step_fault(step: Step, before: tuple[Step, ...]) -> str | None:
    reconstructs = [n for n, earlier in enumerate(before) if isinstance(earlier, Reconstruct)]
    if isinstance(step, Reconstruct) and reconstructs:
        return "has two reconstruct steps. Keep one"
    if isinstance(step, Synthesise) and not (step.arrays() or reconstructs):
        return (
            "has a synthesise step with no reconstruct step before it. Add one, and patches; or "
            "give it a probe, to train on random objects"
        )
    if RECONSTRUCTION in step.tasks() and not reconstructs:
        return f"has a {step.step} step with no reconstruct step before it. Add one"
    if (
        RECONSTRUCTION in step.tasks()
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
