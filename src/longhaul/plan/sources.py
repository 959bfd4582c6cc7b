"""The tasks that bring one of a dataset's files into the store, and unpack it."""

from dataclasses import dataclass, replace
from pathlib import Path

from longhaul.config.dataset import FileSettings
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import file_path, origin
from longhaul.fetch.stand_ins import HEAD_BYTES, refuse_stand_in
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import checksum, decisive
from longhaul.store.digests import last_digest, remembered_digest


@dataclass(frozen=True)
class SourceTasks:
    fetched: Task | LocalFile
    unpacked: Task | LocalFile


def plan_source(dataset: str, file: str, source: FileSettings, digests: Path) -> SourceTasks:
    name, label = f"{dataset}.{file}", f"datasets.{dataset}.files.{file}"
    if source.simulate:
        simulation = Task("simulate", name, {"simulate": decisive(source.simulate)})
        return SourceTasks(simulation, simulation)
    options = {"label": label, "source": source.model_dump(exclude={"simulate"})}
    path = _local_path(source)
    if path is None:
        # Only the first address names an unpinned file, so that mirrors can come and go. It is
        # stored as a checksum, since it may hold a password or a signature.
        content = _strongest_pin(source) or {"address": checksum((source.url or ())[0])}
        download = Task("download", name, content, options=options)
        return SourceTasks(download, Task("decompress", name, {}, {"file": download}, {}, options))

    from longhaul.fetch.decompress import is_packed  # here, to keep other plans quick

    local = _local_file(label, path, source, digests)
    decompress = Task("decompress", name, {}, {"file": local}, {}, options)
    if local.absence or is_packed(path):
        return SourceTasks(local, decompress)
    return SourceTasks(local, replace(local, identity=decompress.identity))


def plan_file(label: str, path: str, digests: Path) -> LocalFile:
    """A file that belongs to no dataset. `label` is the setting that names it."""
    return _local_file(label, Path(path).expanduser(), FileSettings(path=path), digests)


def _local_path(source: FileSettings) -> Path | None:
    if source.url is None:
        return Path(str(source.path)).expanduser()
    # An unpinned file:// is known by its content too, so that an edit is noticed.
    is_local = origin(source.url[0]) is None and len(source.url) == 1 and not source.pins
    return file_path(source.url[0]) if is_local else None


def _local_file(label: str, path: Path, source: FileSettings, digests: Path) -> LocalFile:
    absence = None
    if path.is_file():
        sha256 = _checked_digest(label, path, source, digests)
    else:
        # Raw data gets archived. What was made from it is still found, by the digest it had.
        fault = "is a folder, not a file" if path.is_dir() else "does not exist"
        absence = (
            f"{label}: {path} {fault}. Correct the path; a relative one starts in {Path.cwd()}."
        )
        sha256 = last_digest(path, digests) or ""
        if not (sha256 or source.pins):
            raise LonghaulError(absence)
    # The same bytes have the same identity, whether they are downloaded or local.
    content = _strongest_pin(source) or {"sha256": sha256}
    return LocalFile(Task("download", "", content).identity, path, sha256, absence)


def _strongest_pin(source: FileSettings) -> dict[str, str]:
    return dict(list(source.pins.items())[:1])


def _checked_digest(label: str, path: Path, source: FileSettings, digests: Path) -> str:
    where = f"{label}: {path}"
    try:
        with path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
    except OSError as error:
        raise LonghaulError(f"{where} cannot be read ({error.strerror}). Allow it.") from None
    pinned = source.pins | ({} if source.size is None else {"size": source.size})
    for kind, expected in pinned.items():
        found = path.stat().st_size if kind == "size" else remembered_digest(path, digests, kind)
        if found != expected:
            refuse_stand_in(head, where)
            what = kind if kind == "size" else f"{kind} checksum"
            raise LonghaulError(
                f"{where} has the {what} {found}, but the config says {expected}. Get the right "
                f"file, or correct {kind}."
            )
    if not source.pins:
        refuse_stand_in(head, where)
    return source.sha256 or remembered_digest(path, digests)
