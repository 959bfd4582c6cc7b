"""Letting a job run the user's Python, from the copy that was frozen when it was planned."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.own.running import running_from
from longhaul.own.untracked_reads import refusing_untracked_reads
from longhaul.stages.job import Job, LocalInput
from longhaul.store.code import frozen, frozen_files


@contextmanager
def own_code(job: Job) -> Iterator[None]:
    digests, store = job.description.code, job.store.root
    root = frozen(store, digests[0]) if digests else None
    sha256s = set(frozen_files(store, digests[0]).values()) if digests else set()
    keyed = [job.folder.path, *([root] if root else []), *(s.path for s in job.inputs.values())]
    keyed += [Path(p) for s in job.inputs.values() if isinstance(s, LocalInput) for p in s.linked]
    with running_from(root, is_keyed=True), refusing_untracked_reads(root, keyed, sha256s):
        yield
