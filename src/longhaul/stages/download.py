"""The download stage: fetches a file, a git repository, a list of URLs or a reference dataset."""

from longhaul.fetch.download import Expected, download
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.job import Job, Outcome
from longhaul.stages import download_git, download_list
from longhaul.stages.first_download import FirstDownload
from longhaul.store.receipt import read_receipt


def run(job: Job) -> Outcome:
    if "list" in job.inputs or "addresses" in job.settings:
        return download_list.run(job)
    if "git" in job.settings:
        return download_git.run(job)
    if "reference" in job.inputs:
        from longhaul.stages import download_reference  # imported late, since it imports h5py

        return download_reference.run(job)
    source = Source.model_validate(job.options["source"])
    label, pins = job.options["label"], source.pins
    record = FirstDownload(job, "first-download", "sha256")
    former = read_receipt(job.folder.previous_receipt_path)
    first = former.outputs[SINGLE_MEMBER]["sha256"] if former else record.read()
    if not pins and first:
        pins = {"sha256": first}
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
        preemption=job.preemption,
    )
    record.write(fetched.sha256)
    return Outcome({target: fetched.sha256}, {"url": fetched.url})
