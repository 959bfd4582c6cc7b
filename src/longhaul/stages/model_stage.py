"""Run the stage of a model's step: read the job's settings, and call the stage's own function."""

from fnmatch import filter as matching

from longhaul.config.preflight import Preflight
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.job import Job, Outcome
from longhaul.models.stage_step import StageStep, StepJob
from longhaul.prepare.samples import Samples
from longhaul.prepare.step import step_errors
from longhaul.stages.user_code import user_code


def run(job: Job) -> Outcome:
    recipe, files = Preflight.model_validate(job.settings), job.files()
    Preflight.model_validate(job.options["preflight"]).run(files)
    *earlier, step = recipe.prepare
    assert isinstance(step, StageStep)
    function = import_object(step.STAGE.run)
    with step_errors(files, step), user_code(job):
        samples = Samples(recipe.fields, files)
        outcome: Outcome = function(
            StepJob(job, step, files, samples, tuple(earlier), recipe.split)
        )
    written = [path.relative_to(job.folder.path).as_posix() for path in outcome.outputs]
    for pattern in step.STAGE.outputs:
        if not matching(written, pattern):
            raise LonghaulError(
                f"{step.STAGE.run} did not return {pattern}, which the stage {step.STAGE.name} "
                "declares. Add it to the Outcome, or remove it from the stage's outputs."
            )
    return outcome
