"""Run a dataset's steps over its samples, in parts that are already shards."""

from longhaul.config.dataset import Recipe
from longhaul.config.survey import Survey
from longhaul.prepare.origin import Origin
from longhaul.prepare.parts import Preparation
from longhaul.prepare.samples import FRAMES, Samples
from longhaul.prepare.step import Context
from longhaul.schema import decisive
from longhaul.stages.job import Job, Outcome
from longhaul.stages.sharding import index_shards, write_parts


def run(job: Job) -> Outcome:
    recipe = Recipe(fields=job.settings["fields"], prepare=job.settings["prepare"])
    files = job.files()
    Survey.model_validate(job.options["survey"]).run(files)
    preparation = Preparation(
        recipe.fields,
        recipe.prepare,
        Context(files, job.task_folders()),
        {role: source.digest for role, source in job.inputs.items()},
        job.description.stage_version,
    )
    shards, made = write_parts(job, preparation.parts(job.settings["samples_per_part"]))
    samples = Samples(recipe.fields, files)
    origin = Origin(
        grid=samples.grid,
        raw_frame_shape=samples.shapes.get(FRAMES, ()),
        frame_steps=decisive(recipe.frame_steps),
    )
    attributes = origin.model_dump(mode="json", exclude={"geometry"})
    facts = {"samples": sum(s.samples for s in shards), "parts": len(shards), "parts_made": made}
    return Outcome(index_shards(job, shards, attributes), facts)
