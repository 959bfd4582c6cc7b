"""Finding the jobs that the store's records speak of in SLURM's queue."""

import os
from collections.abc import Sequence

from longhaul import slurm
from longhaul.store.names import Names


class Queue:
    """SLURM is asked once, and only if there is a record."""

    def __init__(self, records: Sequence[Names]) -> None:
        self.silence: str | None = None  # why SLURM has not answered
        self._cluster: str | None = None
        self._jobs: list[slurm.SlurmJob] = []
        self._hides_others = True
        users = {record.uid for record in records if record.uid is not None}
        try:
            if users:
                self._cluster = slurm.cluster_name()
                here = {r.uid for r in records if r.uid is not None and self._is_here(r)}
                self._jobs = slurm.jobs_of(here) if here else []
                self._hides_others = bool(here - {os.getuid()}) and slurm.hides_others_jobs()
        except slurm.NoAnswer as error:
            self.silence = str(error)

    def job(self, record: Names) -> slurm.SlurmJob | None:
        """The job, if it waits or runs."""
        alive = (job for job in self._jobs if not job.has_ended and self._is_here(record))
        found = [job for job in alive if job.name.endswith(str(record.job_name))]
        return min(found, key=lambda job: job.state != "RUNNING", default=None)

    def by_id(self, job_id: str | None) -> slurm.SlurmJob | None:
        return next((job for job in self._jobs if job.id == job_id), None)

    def would_show(self, record: Names) -> bool:
        """Whether a job that is not listed is thereby known to have ended."""
        is_hidden = self._hides_others and record.uid != os.getuid()
        return self.silence is None and self._is_here(record) and not is_hidden

    def _is_here(self, record: Names) -> bool:
        return record.cluster == self._cluster
