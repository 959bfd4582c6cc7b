"""Make a simulated file's members."""

from pydantic import TypeAdapter

from longhaul.config.dataset import AnySimulation
from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.models.sweeps import Sweeps
from longhaul.stages.job import Job, Outcome


def run(job: Job) -> Outcome:
    source: AnySimulation = TypeAdapter(AnySimulation).validate_python(job.settings["simulate"])
    label = f"simulate {job.description.name}"
    sweeps = Sweeps(job.folder.work / "sweeps", label, job.pace, job.guard)
    paths = source.write(job.folder.path / MEMBERS_FOLDER, job.guard, sweeps)
    return Outcome(dict.fromkeys(paths))
