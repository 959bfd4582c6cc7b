"""Checking a dataset's files, shapes, split and model before any long work starts.

It reads only headers and positions, of the files that are available so far. Planning runs it, and
jobs run it again once the files have been downloaded.
"""

from longhaul import registry
from longhaul.config.dataset import Recipe
from longhaul.config.models import ModelChoice
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.formats.opening import DeferredToJob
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
    Population,
    RegionSplit,
    Split,
    is_grouped,
    split_masks,
)
from longhaul.prepare.step import UnfitError, shapes_after


class ModelUsage(ModelChoice):
    """The model that a dataset's samples are for, and whether it trains on them."""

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


class Preflight(Recipe):
    split: Split | None = None
    usage: ModelUsage | None = None
    geometry: Geometry = Geometry()

    def run(self, files: Files) -> None:
        try:
            self._run(files)
        except DeferredToJob:
            self._run(Files(files.dataset, {}, listed_in=files.listed_in))

    def _run(self, files: Files) -> None:
        shapes: Shapes = dict.fromkeys(self.fields)
        has_runs = isinstance(self.fields.get(LABEL), RunLengthField)
        if has_runs and not isinstance(self.fields.get(IMAGE), MembersField):
            raise LonghaulError(
                f"datasets.{files.dataset}.fields has run_lengths, which refer to the names of the "
                f"images. Give it the field {IMAGE}, with `members`."
            )
        has_files = bool(self.fields) and all(f in files.members for f in self.field_files())
        if self.generator and not self.fields:
            steps = self.prepare[self.prepare.index(self.generator) :]
            return self.model_copy(update={"prepare": steps}).run_from({}, files)
        if has_files and self.is_by_members:
            members = member_samples(self.fields, files)
            shapes |= members.shapes(self.allow_missing or 0)
            # Positions would have to be read from every member.
            needs_positions = isinstance(self.split, RegionSplit) and POSITIONS in shapes
            if self.split and not (needs_positions or is_grouped(self.split)):
                count, identities = len(members.rows), members.identities()
                split_masks(
                    files.dataset, self.split, Population((count,), count, None, identities)
                )
        elif has_files:
            samples = Samples(self.fields, files)
            shapes |= samples.shapes
            if samples.geometry:
                where = f"datasets.{files.dataset}.geometry"
                self.geometry.require_agreement(samples.geometry, where)
            self._check_samples(files, samples)
        if is_scan(self.fields):
            shapes[VALID] = shapes[FRAMES]
        return self.run_from(shapes, files)

    def run_from(self, shapes: Shapes, files: Files) -> None:
        """Check the steps and the model, on samples of these shapes."""
        shapes = shapes_after(self.prepare, shapes, files)
        if self.usage:
            self.usage.check(files.dataset, shapes)

    def _check_samples(self, files: Files, samples: Samples) -> None:
        positions, masks = samples.positions(), {}
        if self.split and (self.stage_steps or not is_grouped(self.split)):
            population = Population(samples.grid, samples.count, positions)
            masks = split_masks(files.dataset, self.split, population)
        for spec in registry.models_for(self.prepare):
            spec.hooks.check_samples(self, files, samples, masks)
