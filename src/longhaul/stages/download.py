"""Fetch one file, a git repository, or the files that a list or a reference's index names."""

from pathlib import Path

from longhaul import durable
from longhaul.fetch.download import Expected, download
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.stages import download_git, download_list
from longhaul.stages.job import Job, Outcome
from longhaul.store.receipt import read_receipt
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "first-download", 1


def run(job: Job) -> Outcome:
    if "list" in job.inputs:
        return download_list.run(job)
    if "git" in job.settings:
        return download_git.run(job)
    if "reference" in job.inputs:
        from longhaul.stages import download_reference  # here, since it takes h5py

        return download_reference.run(job)
    source = Source.model_validate(job.options["source"])
    label, pins = job.options["label"], source.pins
    # Later tasks were made from the first download's bytes, so a second must bring the same.
    # Its digest is noted in the project too, since a purge may take the receipt.
    note = Path(job.description.state, "downloads", f"{job.description.key[:32]}.json")
    former = read_receipt(job.folder.former_receipt_path)
    noted = durable.read_json(note)
    first = (
        former.outputs[SINGLE_MEMBER] if former else noted and unstamp(noted, KIND, VERSION, note)
    )
    if not pins and first:
        pins = {"sha256": first["sha256"]}
        label += " (held to the sha256 of its first download; pin a new one to accept a change)"
    target = job.folder.path / SINGLE_MEMBER
    fetched = download(
        source.url or (),
        target,
        job.folder.work,
        Expected(size=source.size, **pins),
        label=label,
        token_env=source.token_env,
        retries=source.retries,
        timeout_s=source.timeout_s,
        guard=job.guard,
        pace=job.pace,
    )
    durable.write_json(note, stamp(KIND, VERSION) | {"sha256": fetched.sha256})
    return Outcome({target: fetched.sha256}, {"url": fetched.url})
