"""Looks up the jobs in the store's GC roots in SLURM's queue."""

import os
from collections.abc import Sequence

from longhaul import slurm
from longhaul.store.gc_roots import GcRoots


class Queue:
    """A snapshot of the queue. SLURM is queried once, and only if there is a job to look for."""

    def __init__(self, records: Sequence[GcRoots]) -> None:
        self.error: str | None = None  # why SLURM has not answered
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
        except slurm.CommandError as error:
            self.error = str(error)

    def job(self, record: GcRoots) -> slurm.SlurmJob | None:
        """Returns the record's job, if it is pending or running."""
        alive = (job for job in self._jobs if not job.has_ended and self._is_here(record))
        found = [job for job in alive if job.name.endswith(str(record.job_name))]
        return min(found, key=lambda job: job.state != "RUNNING", default=None)

    def by_id(self, job_id: str | None) -> slurm.SlurmJob | None:
        return next((job for job in self._jobs if job.id == job_id), None)

    def would_show(self, record: GcRoots) -> bool:
        """Returns whether the queue would list this job, so that its absence means it has ended."""
        is_hidden = self._hides_others and record.uid != os.getuid()
        return self.error is None and self._is_here(record) and not is_hidden

    def _is_here(self, record: GcRoots) -> bool:
        return record.cluster == self._cluster
