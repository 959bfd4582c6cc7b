"""Fetch the shards that another project has exported, and hold each to its checksum."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.download import download
from longhaul.fetch.partial import held_bytes
from longhaul.fetch.reference import Reference, beside, read_reference
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.pacing import Pace, Paused
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import IDENTITY
from longhaul.shards.manifest import MANIFEST_NAME, read_manifest
from longhaul.stages.job import Job, Outcome
from longhaul.store.folders import Store

FILES_AT_ONCE = 4


class _FilePace(Pace):
    """One file's part in the job's pace, which counts the bytes of all."""

    def __init__(self, pace: Pace, name: str, held: dict[str, int], failed: threading.Event):
        self._pace, self._name, self._held, self._failed = pace, name, held, failed

    def must_stop(self, needed_s: float = 0.0) -> bool:
        return self._failed.is_set() or self._pace.must_stop(needed_s)

    def kept(self, done: int) -> None:
        self._held[self._name] = done
        self._pace.kept(sum(self._held.values()))


def run(job: Job) -> Outcome:
    source, label = Source.model_validate(job.options["source"]), job.options["label"]
    reference = read_reference(job.inputs["reference"].members()[SINGLE_MEMBER].path, label)
    folder, work = job.folder.path, job.folder.work
    indexes = source.url or (Path(str(source.path)).expanduser().absolute().as_uri(),)
    # A file gets its name only once it has passed its checksum.
    sizes = {name: file.size or 0 for name, file in reference.files.items()}
    wanted = [name for name in sizes if not durable.has_size(folder / name, sizes[name])]
    held = sizes | {name: held_bytes(work / name, reference.files[name]) for name in wanted}
    job.pace.begin(sum(held.values()), "bytes")
    failed, errors, imported = threading.Event(), list[Exception](), _imported(job.store)

    def obtain(name: str, pace: Pace) -> None:
        if pace.must_stop():
            raise Paused
        sha256 = reference.files[name].sha256
        with suppress(KeyError, FileNotFoundError):
            if durable.file_digest(imported[sha256]) == sha256:
                durable.link_or_copy(imported[sha256], folder / name)
                return
        download(
            [beside(index, name) for index in indexes],
            folder / name,
            work / name,
            reference.files[name],
            label=f"{label} ({name})",
            token_env=source.token_env,
            retries=source.retries,
            timeout_s=source.timeout_s,
            guard=job.guard,
            pace=pace,
        )

    def fetch(name: str) -> None:
        pace = _FilePace(job.pace, name, held, failed)
        try:
            obtain(name, pace)
        except Exception as error:
            errors.append(error)
            failed.set()
        else:
            pace.kept(sizes[name])

    with ThreadPoolExecutor(FILES_AT_ONCE) as workers:
        workers.map(fetch, wanted)
    if errors:
        raise errors[0]
    _check(folder, reference, label)
    outputs = {folder / name: file.sha256 for name, file in reference.files.items()}
    return Outcome(outputs, {"provenance": reference.provenance})


def _imported(store: Store) -> dict[str | None, Path]:
    """By sha256, what other references have brought, such as an earlier export of this one."""
    return {
        output["sha256"]: other.path / name
        for other in store.folders("download")
        if (other.path / MANIFEST_NAME).exists() and (receipt := other.receipt())
        for name, output in receipt.outputs.items()
    }


def _check(folder: Path, reference: Reference, label: str) -> None:
    """That the files are one dataset, as an export makes it."""
    unsound = LonghaulError(f"{label} does not list the files of one dataset. Export it again.")
    if MANIFEST_NAME not in reference.files:
        raise unsound
    manifest = read_manifest(folder)
    needed = {shard.file: shard.sha256 for shard in manifest.shards}
    if manifest.splits:
        needed[manifest.splits.file] = manifest.splits.sha256
    listed = {name: f.sha256 for name, f in reference.files.items() if name != MANIFEST_NAME}
    if listed != needed or IDENTITY not in manifest.fields:
        raise unsound
    try:
        Origin.model_validate(manifest.attributes)
    except ValidationError:
        raise LonghaulError(
            f"{label} was exported by a longhaul that records more than this one reads. Upgrade "
            "longhaul."
        ) from None
