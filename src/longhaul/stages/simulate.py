"""Make a simulated file's members."""

from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.sweeps import Sweeps
from longhaul.stages.job import Job, Outcome


def run(job: Job) -> Outcome:
    scan = SimulatedScan.model_validate(job.settings["simulate"])
    label = f"simulate {job.description.name}"
    sweeps = Sweeps(job.folder.work / "sweeps", label, job.pace, job.guard)
    return Outcome(dict.fromkeys(scan.write(job.folder.path / MEMBERS_FOLDER, job.guard, sweeps)))
