"""Finding faults before any long work: in members, shapes, the split and what a model takes.

It reads only headers and positions, and checks what the files at hand allow. So planning runs it,
and so does each job that has more of the files than planning had.
"""

import numpy as np
from numpy.typing import NDArray

from longhaul.config.dataset import Recipe
from longhaul.config.models import ModelChoice
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.formats.opening import LeftToTheJob
from longhaul.models.ptychonn.given import require_same_pixels
from longhaul.models.ptychonn.steps import Patches
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.samples import (
    FRAMES,
    IMAGE,
    LABEL,
    POSITIONS,
    VALID,
    MembersField,
    RunLengthField,
    Samples,
    Shapes,
    is_scan,
)
from longhaul.prepare.segmentation import member_samples
from longhaul.prepare.splits import (
    Mask,
    Population,
    RegionSplit,
    Split,
    learnt_from,
    require_labels,
    split_masks,
)
from longhaul.prepare.step import UnfitError, blaming, shapes_after


class Use(ModelChoice):
    """An experiment's use of a dataset."""

    experiment: str
    training: bool

    def check(self, dataset: str, shapes: Shapes) -> None:
        try:
            self.model.check(shapes, training=self.training)
        except UnfitError as error:
            raise LonghaulError(
                f"experiments.{self.experiment}, on datasets.{dataset}: {error}."
            ) from None
        try:
            self.model.check_inference(self.infer, shapes)
        except UnfitError as error:
            raise LonghaulError(f"experiments.{self.experiment}.infer.{error}.") from None


class Survey(Recipe):
    split: Split | None = None
    use: Use | None = None
    geometry: Geometry = Geometry()

    def run(self, files: Files) -> None:
        try:
            self._run(files)
        except LeftToTheJob:
            self._run(Files(files.dataset, {}, listed_in=files.listed_in))

    def _run(self, files: Files) -> None:
        shapes: Shapes = dict.fromkeys(self.fields)
        has_runs = isinstance(self.fields.get(LABEL), RunLengthField)
        if has_runs and not isinstance(self.fields.get(IMAGE), MembersField):
            raise LonghaulError(
                f"datasets.{files.dataset}.fields has run_lengths, which go by the names of the "
                f"images. Give it the field {IMAGE}, with `members`."
            )
        is_at_hand = bool(self.fields) and all(f in files.members for f in self.field_files())
        if self.from_probe and not self.fields:
            steps = self.prepare[self.prepare.index(self.from_probe) :]
            return self.model_copy(update={"prepare": steps}).run_from({}, files)
        if is_at_hand and self.is_by_members:
            members = member_samples(self.fields, files)
            shapes |= members.shapes(self.allow_missing or 0)
            # Positions would have to be read from every member.
            if self.split and not (isinstance(self.split, RegionSplit) and POSITIONS in shapes):
                count, identities = len(members.rows), members.identities()
                split_masks(
                    files.dataset, self.split, Population((count,), count, None, identities)
                )
        elif is_at_hand:
            samples = Samples(self.fields, files)
            shapes |= samples.shapes
            if samples.geometry:
                where = f"datasets.{files.dataset}.geometry"
                self.geometry.require_agreement(samples.geometry, where)
            self._check_selections(files, samples)
        if is_scan(self.fields):
            shapes[VALID] = shapes[FRAMES]
        return self.run_from(shapes, files)

    def run_from(self, shapes: Shapes, files: Files) -> None:
        """Check the steps and the model, on samples of these shapes."""
        shapes = shapes_after(self.prepare, shapes, files)
        if self.use:
            self.use.check(files.dataset, shapes)

    def reconstructed(self, dataset: str, samples: Samples, positions: NDArray[np.float64]) -> Mask:
        """The frames that the reconstruct step takes. None of them is held out."""
        assert self.reconstruct
        chosen = self.reconstruct.chooses(positions)
        if self.split and self.reconstruct.reaches_test_of(self.split):
            population = Population(samples.grid, samples.count, positions)
            chosen &= learnt_from(split_masks(dataset, self.split, population))
        return chosen

    def _check_selections(self, files: Files, samples: Samples) -> None:
        positions, masks = samples.positions(), {}
        if self.split:
            population = Population(samples.grid, samples.count, positions)
            masks = split_masks(files.dataset, self.split, population)
        for step in self.prepare:
            if isinstance(step, Patches) and step.image and step.image.file in files.members:
                with blaming(files, step):
                    require_same_pixels(step.image, files, samples.geometry)
        if self.reconstruct is None or positions is None or FRAMES not in samples.shapes:
            return
        with blaming(files, self.reconstruct):
            chosen = self.reconstruct.chooses(positions)
        frame = shapes_after(self.steps_before_reconstruct, dict(samples.shapes), files)[FRAMES]
        for step in self.prepare:
            if isinstance(step, Patches) and not step.image:
                require_labels(files.dataset, masks, chosen)
                with blaming(files, step):
                    step.check_within(frame)
