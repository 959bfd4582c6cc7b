"""Fetches a git repository at one commit, and stores its working copy as a tar."""

import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from longhaul import durable
from longhaul.fetch.git import Repository, check_out, no_git
from longhaul.job import Job, Outcome
from longhaul.preemption import Paused
from longhaul.stages.commands.processes import started
from longhaul.stages.commands.shell import POLL_S, Shell
from longhaul.stages.first_download import FirstDownload
from longhaul.store.receipt import read_receipt

CHECKOUT = "checkout.tar"


def run(job: Job) -> Outcome:
    repository, label = Repository.model_validate(job.options["git"]), job.options["label"]
    if not shutil.which("git"):
        raise no_git(label)
    record = FirstDownload(job, "first-commit", "commit")
    former = read_receipt(job.folder.previous_receipt_path)
    first = former.facts["commit"] if former else record.read()
    if first and not repository.is_pinned:
        repository = repository.model_copy(update={"commit": first})
        label += " (held to the commit of its first download; pin a new one to accept a change)"
    copy, mark = job.folder.work.absolute() / "checkout", Shell(job).mark
    shutil.rmtree(copy, ignore_errors=True)
    commit = check_out(repository, copy, label, partial(_git, job, mark))
    target = job.folder.path / CHECKOUT
    with durable.replacing(target, job.guard) as temporary, tarfile.open(temporary, "w") as archive:
        archive.add(copy, ".")
    record.write(commit)
    return Outcome({target: None}, {"url": repository.address, "commit": commit})


def _git(job: Job, mark: str, command: Sequence[str], env: Mapping[str, str]) -> tuple[int, str]:
    with tempfile.TemporaryFile() as output:
        with started(command, Path.cwd(), env, output, mark) as (git, _):
            while git.returncode is None:
                if job.preemption.should_stop():
                    raise Paused
                with suppress(subprocess.TimeoutExpired):
                    git.wait(POLL_S)
        output.seek(0)
        return git.returncode, output.read().decode(errors="replace")
