"""Make a simulated file's members."""

from pydantic import TypeAdapter

from longhaul.config.choices import AnySimulation
from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.job import Job, Outcome
from longhaul.models.resumable_batches import ResumableBatches


def run(job: Job) -> Outcome:
    source: AnySimulation = TypeAdapter(AnySimulation).validate_python(job.settings["simulate"])
    label = f"simulate {job.description.name}"
    batches = ResumableBatches(job.folder.work / "sweeps", label, job.preemption, job.guard)
    paths = source.write(job.folder.path / MEMBERS_FOLDER, job.guard, batches)
    return Outcome(dict.fromkeys(paths))
