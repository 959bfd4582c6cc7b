"""Lets a job run the user's Python code from the copy that was frozen at planning time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.job import Job, LocalInput
from longhaul.store.code import verified_copy
from longhaul.usercode.running import running_from
from longhaul.usercode.untracked_reads import refusing_untracked_reads


@contextmanager
def user_code(job: Job) -> Iterator[None]:
    digests, store = job.description.code, job.store.root
    root, files = verified_copy(store, digests[0]) if digests else (None, {})
    sha256s = set(files.values())
    keyed = [job.folder.path, *([root] if root else []), *(s.path for s in job.inputs.values())]
    keyed += [Path(p) for s in job.inputs.values() if isinstance(s, LocalInput) for p in s.linked]
    with running_from(root, is_keyed=True), refusing_untracked_reads(root, keyed, sha256s):
        yield
