"""Run a dataset's steps over its samples, in parts that are already shards."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from longhaul.config.dataset import Recipe
from longhaul.config.survey import Survey
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.members import FILE_ROLE, MEMBERS_FOLDER
from longhaul.models.ptychonn.given import read_probe
from longhaul.models.ptychonn.orientations import AS_STATED
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.steps import RECONSTRUCTION, Synthesise
from longhaul.own.settings import Named
from longhaul.prepare.images import Cast, FftShift, Threshold
from longhaul.prepare.loading import with_copies
from longhaul.prepare.origin import Origin
from longhaul.prepare.own_dataset import OwnSamples
from longhaul.prepare.packed import PackedArray
from longhaul.prepare.parts import (
    Part,
    Preparation,
    cut_into_parts,
    parts_of_shards,
    samples_per_batch,
)
from longhaul.prepare.samples import BLANK, FRAMES, MISSING_COUNT, POSITIONS, Samples, Shapes
from longhaul.prepare.segmentation import member_samples
from longhaul.prepare.step import Context, copies_made
from longhaul.schema import decisive
from longhaul.shards import Dataset
from longhaul.stages.extending import extending, note_growth
from longhaul.stages.job import Job, LocalInput, Outcome, TaskInput
from longhaul.stages.own_code import own_code
from longhaul.stages.screening import screen
from longhaul.stages.sharding import index_shards, write_parts
from longhaul.store.parts import PartPool

log = logging.getLogger(__name__)

# The user's samples may be slow to make, and a job can stop only between batches.
OWN_AT_ONCE = 16


def run(job: Job) -> Outcome:
    with own_code(job):
        return _prepare(job)


def _prepare(job: Job) -> Outcome:
    settings = dict(job.settings)
    samples_each = settings.pop("samples_per_part")
    recipe, survey = Recipe.model_validate(settings), Survey.model_validate(job.options["survey"])
    context = Context(job.files(), job.task_folders())
    if "samples" in job.inputs:
        return _from_shards(job, recipe, survey, context, samples_each)
    if recipe.python:
        return _from_python(job, recipe.python, survey, samples_each)
    survey.run(context.files)
    digests = {role: source.digest for role, source in job.inputs.items()}
    version = job.description.stage_version
    preparation = Preparation(recipe.fields, recipe.prepare, context, digests, version)
    if recipe.is_by_members:
        return _from_members(job, preparation, recipe.allow_missing or 0, samples_each)
    if step := recipe.from_probe:
        return _from_probe(job, preparation, step, samples_each)
    samples = Samples(recipe.fields, context.files)
    origin = Origin(
        grid=samples.grid,
        raw_frame_shape=samples.shapes.get(FRAMES, ()),
        measured_geometry=samples.geometry,
        detector=samples.detector,
        axes=getattr(recipe.fields.get(POSITIONS), "axes", None) if samples.detector else None,
    )
    origin = _with_reconstruction(origin, context)
    outcome = _write(job, preparation.parts(samples, samples_each), origin.after(recipe.prepare))
    return _with_what_is_missing(job, outcome, samples.count) if samples.detector else outcome


def _with_what_is_missing(job: Job, outcome: Outcome, measured: int) -> Outcome:
    samples = Dataset(job.folder.path)
    known = samples.read(slice(measured), [MISSING_COUNT, BLANK])
    pixels, frames = (
        int(known[MISSING_COUNT][~known[BLANK]].sum(dtype=int)),
        int(known[BLANK].sum()),
    )
    if pixels or frames:
        log.warning(
            "datasets.%s: %s blank frames, and %s pixels of the others, are left out as missing.",
            job.options["dataset"],
            f"{frames:,}",
            f"{pixels:,}",
        )
    return replace(
        outcome, facts=outcome.facts | {"missing_pixels": pixels, "blank_frames": frames}
    )


def _with_reconstruction(origin: Origin, context: Context) -> Origin:
    if RECONSTRUCTION not in context.tasks:
        return origin
    found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)
    corrected = None if found.orientation == AS_STATED else found.orientation
    return origin.model_copy(
        update={"probes": (PackedArray.of(found.probe),), "orientation": corrected}
    )


def _from_probe(job: Job, whole: Preparation, step: Synthesise, samples_each: int) -> Outcome:
    """The steps before this one are for the measured frames that the model will meet."""
    place, context = whole.steps.index(step), whole.context
    parts = replace(whole, steps=whole.steps[place:]).made_up_parts(samples_each)
    given = tuple(PackedArray.of(read_probe(ref, context.files)) for ref in step.arrays())
    origin = _with_reconstruction(Origin(grid=(step.count,), probes=given), context)
    if origin.probes and all(
        isinstance(s, FftShift | Threshold | Cast) for s in whole.steps[:place]
    ):
        origin = origin.model_copy(update={"raw_frame_shape": origin.probes[0].shape[1:]})
    return _write(job, parts, origin.after(whole.steps))


def _from_members(job: Job, preparation: Preparation, allowed: int, samples_each: int) -> Outcome:
    members = member_samples(preparation.fields, preparation.context.files)
    if unused := members.unused:
        log.warning("Masks with no image are left out: %s (%d in all).", unused[0], len(unused))
    faults, pace = screen(job, members, allowed) if allowed else ({}, job.pace)
    for fault in faults.values():
        log.warning("Left out: %s", fault)
    origin = Origin(
        grid=(len(members.rows) - len(faults),),
        raw_frame_shape=members.shapes(allowed).get(FRAMES, ()),
    )
    parts = preparation.member_parts(members, samples_each, faults)
    outcome = _write(replace(job, pace=pace), parts, origin.after(preparation.steps))
    missing = {members.rows[number].names[0]: fault for number, fault in faults.items()}
    return replace(outcome, facts=outcome.facts | {"missing": missing})


def _from_python(job: Job, own: Named, survey: Survey, samples_each: int) -> Outcome:
    paths = {role.removeprefix(FILE_ROLE): _path(source) for role, source in job.inputs.items()}
    samples = OwnSamples(own, paths)
    shapes: Shapes = {name: values.shape for name, values in samples.first.items()}
    survey.run_from(shapes, job.files())
    recipe = [job.description.stage_version, decisive(own), job.inputs_digest]
    at_once = min(samples_per_batch(sum(v.nbytes for v in samples.first.values())), OWN_AT_ONCE)
    parts = cut_into_parts(recipe, samples.read, samples.count, samples_each, at_once)
    return _write(
        job, parts, Origin(grid=(samples.count,), raw_frame_shape=shapes.get(FRAMES) or ())
    )


def _path(source: TaskInput | LocalInput) -> Path:
    """A file itself, or the folder that an archive was unpacked into."""
    if isinstance(source, LocalInput):
        return source.path.absolute()
    members = source.members()
    is_single = list(members) == [SINGLE_MEMBER]
    return (members[SINGLE_MEMBER].path if is_single else source.path / MEMBERS_FOLDER).absolute()


def _from_shards(
    job: Job, recipe: Recipe, survey: Survey, context: Context, samples_each: int
) -> Outcome:
    folder, steps = job.task("samples").path, recipe.prepare
    samples, copies = Dataset(folder), copies_made(steps)
    survey.run_from({name: field.shape for name, field in samples.fields.items()}, context.files)
    parts = parts_of_shards(samples, steps, context, job.description.stage_version, samples_each)
    splits = {name: with_copies(Dataset(folder, name).indices, copies) for name in samples.splits}
    return _write(job, parts, Origin.of(samples.attributes).after(steps), splits)


def _write(
    job: Job, parts: Sequence[Part], origin: Origin, splits: Mapping[str, Any] | None = None
) -> Outcome:
    pool = PartPool(job.store.parts)
    shards, made = write_parts(job, [extending(part, pool) for part in parts])
    note_growth(parts, pool)
    facts = {"samples": sum(s.samples for s in shards), "parts": len(shards), "parts_made": made}
    return Outcome(index_shards(job, shards, origin.attributes, splits), facts)
