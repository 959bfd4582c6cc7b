"""Letting a job run the user's Python, from the copy that was frozen when it was planned."""

from contextlib import AbstractContextManager

from longhaul.own.running import running_from
from longhaul.stages.job import Job
from longhaul.store.code import frozen


def own_code(job: Job) -> AbstractContextManager[None]:
    digests = job.description.code
    return running_from(frozen(job.store.root, digests[0]) if digests else None)
