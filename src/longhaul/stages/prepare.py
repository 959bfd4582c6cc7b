"""The `prepare` stage: applies a dataset's steps to its samples, and writes the parts as shards."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from longhaul import registry
from longhaul.config.dataset import Recipe
from longhaul.config.preflight import Preflight
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.members import FILE_ROLE, MEMBERS_FOLDER
from longhaul.job import Job, LocalInput, Outcome, TaskInput
from longhaul.prepare.fields import FieldSource
from longhaul.prepare.images import Cast, FftShift, Threshold
from longhaul.prepare.imported_shards import ImportedShards
from longhaul.prepare.loading import with_copies
from longhaul.prepare.origin import Origin
from longhaul.prepare.parts import (
    Part,
    Preparation,
    batch_size_for,
    cut_into_parts,
    parts_of_shards,
    samples_per_batch,
)
from longhaul.prepare.samples import BLANK, FRAMES, MISSING_COUNT, POSITIONS, Samples, Shapes
from longhaul.prepare.screening import warn_of_missing_data
from longhaul.prepare.segmentation import member_samples
from longhaul.prepare.step import AddingStep, Context, copies_made
from longhaul.prepare.user_dataset import PythonDataset, UserSamples
from longhaul.schema import key_settings
from longhaul.shards import Dataset
from longhaul.stages.extending import extending, record_growth
from longhaul.stages.screening import screen
from longhaul.stages.sharding import index_shards, write_parts
from longhaul.stages.user_code import user_code
from longhaul.store.parts import PartPool

log = logging.getLogger(__name__)

# The user's samples may be slow to make, and a job can stop only between batches.
USER_BATCH_SIZE = 16


def run(job: Job) -> Outcome:
    with user_code(job):
        return _prepare(job)


def _prepare(job: Job) -> Outcome:
    settings = dict(job.settings)
    samples_each = settings.pop("samples_per_part")
    recipe, preflight = (
        Recipe.model_validate(settings),
        Preflight.model_validate(job.options["preflight"]),
    )
    context = Context(job.files(), job.task_folders())
    if "samples" in job.inputs:
        return _from_shards(job, recipe, preflight, context, samples_each)
    if recipe.python:
        return _from_python(job, recipe.python, preflight, samples_each)
    if recipe.from_shards:
        return _imported(job, recipe.from_shards, preflight, samples_each)
    preflight.run(context.files)
    digests = {role: source.digest for role, source in job.inputs.items()}
    version = job.description.stage_version
    preparation = Preparation(recipe.fields, recipe.prepare, context, digests, version)
    if recipe.is_by_members:
        return _from_members(job, preparation, recipe.allow_missing or 0, samples_each)
    if step := recipe.generator:
        return _generated(job, preparation, step, samples_each)
    samples = Samples(recipe.fields, context.files)
    origin = _completed(origin_of(samples, recipe.fields), preparation)
    outcome = _write(job, preparation.parts(samples, samples_each), origin.after(recipe.prepare))
    return _with_what_is_missing(job, outcome, samples.count) if samples.detector else outcome


def origin_of(samples: Samples, fields: Mapping[str, FieldSource]) -> Origin:
    """The origin of raw samples, before any step."""
    return Origin(
        grid=samples.grid,
        raw_frame_shape=samples.shapes.get(FRAMES, ()),
        measured_geometry=samples.geometry,
        detector=samples.detector,
        axes=getattr(fields.get(POSITIONS), "axes", None) if samples.detector else None,
    )


def _with_what_is_missing(job: Job, outcome: Outcome, measured: int) -> Outcome:
    samples = Dataset(job.folder.path)
    known = samples.read(slice(measured), [MISSING_COUNT, BLANK])
    pixels, frames = (
        int(known[MISSING_COUNT][~known[BLANK]].sum(dtype=int)),
        int(known[BLANK].sum()),
    )
    warn_of_missing_data(job.options["dataset"], frames, pixels)
    return replace(
        outcome, facts=outcome.facts | {"missing_pixels": pixels, "blank_frames": frames}
    )


def _completed(origin: Origin, preparation: Preparation) -> Origin:
    steps = tuple(preparation.steps)
    for spec in registry.models_for(steps):
        origin = spec.hooks.complete_origin(origin, steps, preparation.context)
    return origin


def _generated(job: Job, whole: Preparation, step: AddingStep, samples_each: int) -> Outcome:
    """The steps before this one apply only to the measured samples, at inference."""
    place = whole.steps.index(step)
    parts = replace(whole, steps=whole.steps[place:]).synthetic_parts(samples_each)
    origin = _completed(Origin(grid=(step.count,)), whole)
    if origin.probes and all(
        isinstance(s, FftShift | Threshold | Cast) for s in whole.steps[:place]
    ):
        origin = origin.model_copy(update={"raw_frame_shape": origin.probes[0].shape[1:]})
    return _write(job, parts, origin.after(whole.steps))


def _from_members(job: Job, preparation: Preparation, allowed: int, samples_each: int) -> Outcome:
    members = member_samples(preparation.fields, preparation.context.files)
    if unused := members.unused:
        log.warning("Masks with no image are left out: %s (%d in all).", unused[0], len(unused))
    errors, preemption = screen(job, members, allowed) if allowed else ({}, job.preemption)
    for message in errors.values():
        log.warning("Left out: %s", message)
    origin = Origin(
        grid=(len(members.rows) - len(errors),),
        raw_frame_shape=members.shapes(allowed).get(FRAMES, ()),
    )
    parts = preparation.member_parts(members, samples_each, errors)
    outcome = _write(replace(job, preemption=preemption), parts, origin.after(preparation.steps))
    missing = {members.rows[number].names[0]: message for number, message in errors.items()}
    return replace(outcome, facts=outcome.facts | {"missing": missing})


def _from_python(
    job: Job, source: PythonDataset, preflight: Preflight, samples_each: int
) -> Outcome:
    paths = {role.removeprefix(FILE_ROLE): _path(source) for role, source in job.inputs.items()}
    samples = UserSamples(source, paths)
    preflight.run_from(samples.shapes, job.files())
    recipe = [job.description.stage_version, key_settings(source), job.inputs_digest]
    sample_bytes = sum(values.nbytes for values in samples.first.values())
    at_once = min(samples_per_batch(sample_bytes or 1), USER_BATCH_SIZE)
    parts = cut_into_parts(recipe, samples.read, samples.count, samples_each, at_once)
    return _write(job, parts, _plain_origin(samples.count, samples.shapes))


def _imported(job: Job, file: str, preflight: Preflight, samples_each: int) -> Outcome:
    """The samples are copied, since each needs an identity and the user may rewrite the folder."""
    where = f"datasets.{job.options['dataset']}.from_shards"
    samples = ImportedShards(job.inputs[FILE_ROLE + file].members(), where)
    fields, count = samples.dataset.fields, len(samples.dataset)
    shapes: Shapes = {name: field.shape for name, field in fields.items()}
    preflight.run_from(shapes, job.files())
    recipe = [job.description.stage_version, "from_shards", job.inputs_digest]
    parts = cut_into_parts(recipe, samples.read, count, samples_each, batch_size_for(fields))
    return _write(job, parts, _plain_origin(count, shapes), samples.splits())


def _plain_origin(count: int, shapes: Shapes) -> Origin:
    frame = shapes.get(FRAMES) or ()
    return Origin(grid=(count,), raw_frame_shape=() if None in frame else frame)


def _path(source: TaskInput | LocalInput) -> Path:
    """Returns the file itself, or the folder that an archive was unpacked into."""
    if isinstance(source, LocalInput):
        return source.path.absolute()
    members = source.members()
    is_single = list(members) == [SINGLE_MEMBER]
    return (members[SINGLE_MEMBER].path if is_single else source.path / MEMBERS_FOLDER).absolute()


def _from_shards(
    job: Job, recipe: Recipe, preflight: Preflight, context: Context, samples_each: int
) -> Outcome:
    folder, steps = job.task("samples").path, recipe.prepare
    samples, copies = Dataset(folder), copies_made(steps)
    preflight.run_from({name: field.shape for name, field in samples.fields.items()}, context.files)
    parts = parts_of_shards(samples, steps, context, job.description.stage_version, samples_each)
    splits = {name: with_copies(Dataset(folder, name).indices, copies) for name in samples.splits}
    return _write(job, parts, Origin.of(samples.attributes).after(steps), splits)


def _write(
    job: Job, parts: Sequence[Part], origin: Origin, splits: Mapping[str, Any] | None = None
) -> Outcome:
    pool = PartPool(job.cache.parts)
    shards, made = write_parts(job, [extending(part, pool) for part in parts])
    record_growth(parts, pool)
    facts = {"samples": sum(s.samples for s in shards), "parts": len(shards), "parts_made": made}
    return Outcome(index_shards(job, shards, origin.attributes, splits), facts)
