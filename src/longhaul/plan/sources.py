"""The tasks that bring one of a dataset's files into the store, and unpack it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from longhaul.config.dataset import FileSettings, LayeredSource
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import file_name, file_path, is_local
from longhaul.fetch.lists.reading import expand_range, has_range, read_list
from longhaul.fetch.placeholders import HEAD_BYTES, reject_placeholder
from longhaul.fetch.reference import INDEX, index_address
from longhaul.fetch.settings import Source
from longhaul.plan.hdf5_links import linked_from
from longhaul.plan.success import with_success_check
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import checksum, key_settings
from longhaul.store.digests import cached_digest, last_digest
from longhaul.store.listings import last_listing, list_folder


@dataclass(frozen=True)
class SourceTasks:
    fetched: Task | LocalFile
    unpacked: Task | LocalFile


def plan_source(
    dataset: str, file: str, source: FileSettings, digests: Path, allow_missing: int | None = None
) -> SourceTasks:
    name, label = f"{dataset}.{file}", f"datasets.{dataset}.files.{file}"
    tasks, success = _plan_source(name, label, source, digests, allow_missing), source.success
    checked = partial(
        with_success_check, label=f"{label}.success", name=name, file_name=name_of(source)
    )
    fetched, unpacked = checked(tasks.fetched, success.download), tasks.unpacked
    if isinstance(unpacked, Task) and unpacked.stage == "decompress":
        unpacked = replace(unpacked, inputs={"file": fetched})
        return SourceTasks(fetched, checked(unpacked, success.decompress))
    return SourceTasks(fetched, checked(unpacked, (*success.download, *success.decompress)))


def name_of(source: Source) -> str | None:
    """The file's original name, from its URL or path."""
    return file_name(source.url[0]) if source.url else source.path and Path(source.path).name


def _plan_source(
    name: str, label: str, source: FileSettings, digests: Path, allow_missing: int | None
) -> SourceTasks:
    if source.simulate:
        simulation = Task("simulate", name, {"simulate": key_settings(source.simulate)})
        return SourceTasks(simulation, simulation)
    if source.list:
        files = _plan_list(name, label, source, digests, allow_missing)
        return SourceTasks(files, files)
    if source.url and has_range(source.url[0]):
        files = _plan_numbered(name, label, source, allow_missing)
        return SourceTasks(files, files)
    if folder := _local_folder(label, source, digests):
        return SourceTasks(folder, folder)
    fetched = _fetched(name, label, source, digests)
    decompress = Task("decompress", name, {}, {"file": fetched}, {}, _options(label, source))
    if isinstance(fetched, Task):
        return SourceTasks(fetched, decompress)

    from longhaul.fetch.decompress import is_packed  # imported late, to keep planning fast

    if fetched.absence or is_packed(fetched.path):
        return SourceTasks(fetched, decompress)
    return SourceTasks(fetched, replace(fetched, identity=decompress.identity))


def plan_reference(dataset: str, source: LayeredSource, digests: Path) -> Task:
    """The task that fetches an exported dataset's shards."""
    label = f"datasets.{dataset}.reference"
    if source.url:
        source = source.model_copy(update={"url": tuple(map(index_address, source.url))})
    elif not str(source.path).endswith(".json"):
        source = source.model_copy(update={"path": str(Path(str(source.path), INDEX))})
    index = _fetched(f"{dataset}.reference.index", label, source, digests)
    options = _options(label, source)
    return Task("download", f"{dataset}.reference", {}, {"reference": index}, options=options)


def _plan_list(
    name: str, label: str, source: FileSettings, digests: Path, allow_missing: int | None
) -> Task:
    listing = _fetched(f"{name}.list", label, source, digests)

    def check() -> None:
        if isinstance(listing, LocalFile):
            read_list(listing.path, source.limit, f"{label}: {listing.path}")

    settings = key_settings({"limit": source.limit, "allow_missing": allow_missing})
    options = _options(label, source) | {"connections": source.connections}
    return Task("download", name, settings, {"list": listing}, options=options, check=check)


def _plan_numbered(name: str, label: str, source: FileSettings, allow_missing: int | None) -> Task:
    url, *mirrors = source.url or ()
    if mirrors or source.pins or source.size is not None:
        raise LonghaulError(
            f"{label}.url names a range of files, which takes no mirror, checksum or size. Set "
            "those to null."
        )

    def check() -> None:
        expand_range(url, f"{label}.url")

    settings = key_settings({"addresses": checksum(url), "allow_missing": allow_missing})
    options = _options(label, source) | {"connections": source.connections}
    return Task("download", name, settings, options=options, check=check)


def _fetched(name: str, label: str, source: LayeredSource, digests: Path) -> Task | LocalFile:
    if path := _local_path(source):
        return _local_file(label, path, source, digests)
    # A file with no checksum is keyed by its first URL only, so that mirrors can change. The URL
    # is hashed, since it may hold a password or a signature.
    content = _strongest_pin(source) or {"address": checksum((source.url or ())[0])}
    if not (source.confirm and source.pins):
        return Task("download", name, content, options=_options(label, source))
    # The URL counts as layout: the download gets a new key, but downstream tasks keep theirs.
    label += " (it has a new url, and an inherited checksum: for another file, set that too)"
    layout = {"url": checksum((source.url or ())[0])}
    return Task(
        "download", name, content, {}, layout, _options(label, source), blocks_downstream=True
    )


def _options(label: str, source: Source) -> dict[str, Any]:
    return {"label": label, "source": source.model_dump(include=set(Source.model_fields))}


def plan_file(label: str, path: str, digests: Path) -> LocalFile:
    """A file that belongs to no dataset. `label` is the setting that names it."""
    return _local_file(label, Path(path).expanduser(), FileSettings(path=path), digests)


def _local_path(source: Source) -> Path | None:
    if source.url is None:
        return Path(str(source.path)).expanduser()
    # A file:// URL with no checksum is treated as a path, so that an edit is noticed.
    is_in_place = is_local(source.url[0]) and len(source.url) == 1 and not source.pins
    return file_path(source.url[0]) if is_in_place else None


def _local_folder(label: str, source: Source, digests: Path) -> LocalFile | None:
    """None unless the source is a folder, or was one before it went missing."""
    path, listing, absence = _local_path(source), None, None
    if path is None or path.is_file():
        return None
    if path.is_dir():
        if source.pins or source.size is not None:
            raise LonghaulError(
                f"{label}: {path} is a folder, which has no checksum or size. Set those to null."
            )
        listing = list_folder(path, digests)
    if not (listing and listing.files):
        absence = _missing_message(label, path, "holds no files" if listing else "does not exist")
        if not (listing := last_listing(path, digests)):
            if path.is_dir():
                raise LonghaulError(absence)
            return None
    digest = listing.digest
    return LocalFile(checksum({"folder": digest}), path, digest, absence, listing)


def _missing_message(label: str, path: Path, problem: str) -> str:
    return f"{label}: {path} {problem}. Correct the path; a relative one starts in {Path.cwd()}."


def _local_file(label: str, path: Path, source: LayeredSource, digests: Path) -> LocalFile:
    absence = None
    if path.is_file():
        sha256 = _checked_digest(label, path, source, digests)
    else:
        # The raw data may have been archived. Its last known digest still finds its results.
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        absence = _missing_message(label, path, problem)
        sha256 = last_digest(path, digests) or ""
        if not (sha256 or (source.pins and not source.confirm)):
            raise LonghaulError(absence)
    # The same bytes have the same identity, whether they are downloaded or local.
    content = _strongest_pin(source) or {"sha256": sha256}
    identity, linked = Task("download", "", content).identity, linked_from(path, sha256, digests)
    if linked.links:
        identity = checksum([identity, linked.links])
    return LocalFile(identity, path, sha256, absence, linked=linked.files)


def _strongest_pin(source: Source) -> dict[str, str]:
    return dict(list(source.pins.items())[:1])


def _checked_digest(label: str, path: Path, source: Source, digests: Path) -> str:
    where = f"{label}: {path}"
    try:
        with path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
    except OSError as error:
        raise LonghaulError(
            f"{where} cannot be read ({error.strerror}). Check its permissions."
        ) from None
    pinned = source.pins | ({} if source.size is None else {"size": source.size})
    for kind, expected in pinned.items():
        found = path.stat().st_size if kind == "size" else cached_digest(path, digests, kind)
        if found != expected:
            reject_placeholder(head, where)
            what = kind if kind == "size" else f"{kind} checksum"
            raise LonghaulError(
                f"{where} has the {what} {found}, but the config says {expected}. Get the right "
                f"file, or correct {kind}."
            )
    if not source.pins:
        reject_placeholder(head, where)
    return source.sha256 or cached_digest(path, digests)
