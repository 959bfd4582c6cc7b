"""Letting a job run the user's Python, from the copy that was frozen when it was planned."""

from collections.abc import Iterator
from contextlib import contextmanager

from longhaul.own.running import running_from
from longhaul.own.strays import warning_of_strays
from longhaul.stages.job import Job
from longhaul.store.code import frozen


@contextmanager
def own_code(job: Job) -> Iterator[None]:
    digests = job.description.code
    root = frozen(job.store.root, digests[0]) if digests else None
    with running_from(root), warning_of_strays(root):
        yield
