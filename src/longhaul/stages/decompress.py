"""The decompress stage: extracts one file. A file that is not packed is hard-linked as it is."""

from longhaul import durable
from longhaul.fetch.decompress import decompress, is_packed
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.job import Job, Outcome


def run(job: Job) -> Outcome:
    source = Source.model_validate(job.options["source"])
    file, target = job.inputs["file"].members()[SINGLE_MEMBER], job.folder.path / MEMBERS_FOLDER
    if not is_packed(file.path):
        durable.link_or_copy(file.path, target / SINGLE_MEMBER)
        return Outcome({target / SINGLE_MEMBER: file.sha256})
    digests = decompress(
        file.path,
        target,
        job.folder.work,
        label=job.options["label"],
        identity=job.inputs_digest,
        max_bytes=round(source.max_expanded_gb * 1e9) if source.max_expanded_gb else None,
        max_members=source.max_members,
        guard=job.guard,
        preemption=job.preemption,
    )
    return Outcome({target / name: sha256 for name, sha256 in digests.items()})
