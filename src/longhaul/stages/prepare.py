"""Run a dataset's steps over its samples, in parts that are already shards."""

import logging
from dataclasses import replace
from typing import Any

from longhaul.config.dataset import Recipe
from longhaul.config.survey import Survey
from longhaul.prepare.members import MemberSamples
from longhaul.prepare.origin import Origin
from longhaul.prepare.parts import Preparation
from longhaul.prepare.samples import FRAMES, Samples
from longhaul.prepare.step import Context, copies_made
from longhaul.schema import decisive
from longhaul.stages.job import Job, Outcome
from longhaul.stages.screening import screen
from longhaul.stages.sharding import index_shards, write_parts

log = logging.getLogger(__name__)


def run(job: Job) -> Outcome:
    settings = dict(job.settings)
    samples_each = settings.pop("samples_per_part")
    recipe, files = Recipe.model_validate(settings), job.files()
    Survey.model_validate(job.options["survey"]).run(files)
    preparation = Preparation(
        recipe.fields,
        recipe.prepare,
        Context(files, job.task_folders()),
        {role: source.digest for role, source in job.inputs.items()},
        job.description.stage_version,
    )
    facts: dict[str, Any] = {}
    grid: tuple[int, ...]
    if recipe.is_by_members:
        members, allowed = MemberSamples(recipe.fields, files), recipe.allow_missing or 0
        faults, pace = screen(job, members, allowed) if allowed else ({}, job.pace)
        job = replace(job, pace=pace)
        for fault in faults.values():
            log.warning("Left out: %s", fault)
        facts["missing"] = {members.rows[n].names[0]: fault for n, fault in faults.items()}
        parts = preparation.member_parts(members, samples_each, faults)
        grid, shapes = (len(members.rows) - len(faults),), members.shapes(allowed)
    else:
        samples, parts = Samples(recipe.fields, files), preparation.parts(samples_each)
        grid, shapes = samples.grid, samples.shapes
    shards, made = write_parts(job, parts)
    origin = Origin(
        grid=grid,
        copies=copies_made(recipe.prepare),
        raw_frame_shape=shapes.get(FRAMES, ()),
        frame_steps=decisive(recipe.frame_steps),
    )
    attributes = origin.model_dump(mode="json", exclude={"geometry"})
    facts |= {"samples": sum(s.samples for s in shards), "parts": len(shards), "parts_made": made}
    return Outcome(index_shards(job, shards, attributes), facts)
