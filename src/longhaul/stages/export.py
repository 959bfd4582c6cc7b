"""The `export` stage: packages finished shards with their checksums and provenance."""

from typing import Any

from longhaul import __version__, durable
from longhaul.fetch.checksums import Expected
from longhaul.fetch.reference import INDEX, Reference
from longhaul.job import Job, Outcome


def run(job: Job) -> Outcome:
    shards, folder = job.task("samples"), job.folder.path
    job.preemption.begin(0, "files")
    files = {name: Expected(**output) for name, output in shards.receipt.outputs.items()}
    for name in files:
        durable.link_or_copy(shards.path / name, folder / name)
    provenance = {
        "longhaul": __version__,
        "dataset": job.description.name,
        "geometry": job.settings["geometry"],
        "tasks": [_with_receipt(job, task) for task in job.options["lineage"]],
    }
    durable.write_json(folder / INDEX, Reference(files, provenance).document(), job.guard)
    outputs = {folder / name: file.sha256 for name, file in files.items()}
    return Outcome(outputs | {folder / INDEX: None})


def _with_receipt(job: Job, task: dict[str, Any]) -> dict[str, Any]:
    """Adds a task's inputs, digest and facts from its receipt, unless it has been purged."""
    receipt = job.store.folder(task["stage"], task["name"], task["key"]).receipt()
    if receipt is None:
        return task
    return task | {
        "inputs": {
            role: {name: read[name] for name in read if name in ("identity", "key", "digest")}
            for role, read in receipt.inputs.items()
        },
        "digest": receipt.digest,
        "facts": receipt.facts,
        "finished": receipt.run["finished"],
    }
