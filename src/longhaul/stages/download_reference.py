"""Downloads the shards that another project exported, and verifies their checksums."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.download import download
from longhaul.fetch.partial import resumable_bytes
from longhaul.fetch.reference import Reference, read_reference, sibling_url
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.job import Job, Outcome
from longhaul.preemption import Paused, Preemption
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import IDENTITY
from longhaul.shards.manifest import MANIFEST_NAME, read_manifest
from longhaul.store.folders import Store

PARALLEL_FILES = 4


class _FilePreemption(Preemption):
    """One file's view of the job's `Preemption`. It reports the total bytes of all files."""

    def __init__(
        self, preemption: Preemption, name: str, held: dict[str, int], failed: threading.Event
    ):
        self._preemption, self._name, self._held, self._failed = preemption, name, held, failed

    def should_stop(self, needed_s: float = 0.0) -> bool:
        return self._failed.is_set() or self._preemption.should_stop(needed_s)

    def saved(self, done: int) -> None:
        self._held[self._name] = done
        self._preemption.saved(sum(self._held.values()))


def run(job: Job) -> Outcome:
    source, label = Source.model_validate(job.options["source"]), job.options["label"]
    reference = read_reference(job.inputs["reference"].members()[SINGLE_MEMBER].path, label)
    folder, work = job.folder.path, job.folder.work
    indexes = source.url or (Path(str(source.path)).expanduser().absolute().as_uri(),)
    # A file gets its final name only after passing its checksum, so its size is proof enough.
    sizes = {name: file.size or 0 for name, file in reference.files.items()}
    wanted = [name for name in sizes if not durable.has_size(folder / name, sizes[name])]
    held = sizes | {name: resumable_bytes(work / name, reference.files[name]) for name in wanted}
    job.preemption.begin(sum(held.values()), "bytes")
    failed, errors, imported = threading.Event(), list[Exception](), _imported(job.cache)

    def obtain(name: str, preemption: Preemption) -> None:
        if preemption.should_stop():
            raise Paused
        sha256 = reference.files[name].sha256
        with suppress(KeyError, FileNotFoundError):
            if durable.file_digest(imported[sha256]) == sha256:
                durable.link_or_copy(imported[sha256], folder / name)
                return
        download(
            [sibling_url(index, name) for index in indexes],
            folder / name,
            work / name,
            reference.files[name],
            label=f"{label} ({name})",
            token_env=source.token_env,
            retries=source.retries,
            timeout_s=source.timeout_s,
            guard=job.guard,
            preemption=preemption,
        )

    def fetch(name: str) -> None:
        preemption = _FilePreemption(job.preemption, name, held, failed)
        try:
            obtain(name, preemption)
        except Exception as error:
            errors.append(error)
            failed.set()
        else:
            preemption.saved(sizes[name])

    with ThreadPoolExecutor(PARALLEL_FILES) as workers:
        workers.map(fetch, wanted)
    if errors:
        raise errors[0]
    _check_dataset(folder, reference, label)
    outputs = {folder / name: file.sha256 for name, file in reference.files.items()}
    return Outcome(outputs, {"provenance": reference.provenance})


def _imported(store: Store) -> dict[str | None, Path]:
    """Index the files of other reference downloads, such as an earlier export of this dataset."""
    return {
        output["sha256"]: other.path / name
        for other in store.folders("download")
        if (other.path / MANIFEST_NAME).exists() and (receipt := other.receipt())
        for name, output in receipt.outputs.items()
    }


def _check_dataset(folder: Path, reference: Reference, label: str) -> None:
    """Raise unless the files form exactly one exported dataset."""
    invalid = LonghaulError(f"{label} does not list the files of one dataset. Export it again.")
    if MANIFEST_NAME not in reference.files:
        raise invalid
    manifest = read_manifest(folder)
    needed = {shard.file: shard.sha256 for shard in manifest.shards}
    if manifest.splits:
        needed[manifest.splits.file] = manifest.splits.sha256
    listed = {name: f.sha256 for name, f in reference.files.items() if name != MANIFEST_NAME}
    if listed != needed or IDENTITY not in manifest.fields:
        raise invalid
    try:
        Origin.model_validate(manifest.attributes)
    except ValidationError:
        raise LonghaulError(
            f"{label} was exported by a newer longhaul, and records more than this one reads. "
            "Upgrade longhaul."
        ) from None
