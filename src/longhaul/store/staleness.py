"""Decides whether a finished task is stale, because something that it was made from has changed.

A key decides a built-in data stage's result, up to rounding. It does not decide the bytes of an
unpinned download, a user's command, or a model and its predictions. So a receipt lists those
**sources** with their digests, and is outdated once one of them has a different digest. Data that
is recomputed from the same sources outdates nothing: upgrading NumPy must not retrain a model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.schema import checksum
from longhaul.stage import BUILT_IN
from longhaul.store.receipt import Receipt

SOURCE_STAGES = tuple(name for name, stage in BUILT_IN.items() if not stage.deterministic)
# Receipt entries: an input's sources, and the files that a command mentioned by path.
SOURCES, FILES_READ = "sources", "files_read"

# Looks up a key's receipt among these stages, or among all stages for None.
Finder = Callable[[str, Collection[str] | None], Receipt | None]
# A source's key → its digest.
Sources = dict[str, str]


def among(receipts: Iterable[Receipt], fallback: Finder) -> Finder:
    by_key = {receipt.key: receipt for receipt in receipts}
    return lambda key, stages: by_key.get(key) or fallback(key, stages)


def source_digest(receipt: Receipt) -> str:
    """Returns a source's digest, ignoring git's own files and a URL list's mirror-specific
    indexes."""
    if receipt.stage != "download":
        return receipt.digest
    data = {
        name: each for name, each in receipt.outputs.items() if not fnmatch(name, "pack-*.json")
    }
    return str(receipt.facts.get("commit") or checksum(data))


class Ancestry:
    """Traces tasks to their sources, visiting each ancestor once however many paths lead to it."""

    def __init__(self, find: Finder) -> None:
        self._find = cache(find)
        self._outdated: dict[tuple[str, str], bool] = {}
        self._sources: dict[str, Sources] = {}

    def passed_on(self, receipt: Receipt, reader: str) -> Sources:
        """Returns the sources that a task of stage `reader` inherits by reading this one."""
        if _is_source(receipt, reader):
            return {receipt.key: source_digest(receipt)}
        return self._direct_sources(receipt)

    def all_sources(self, receipt: Receipt) -> Sources:
        """Returns a task's sources, and theirs, recursively."""
        found, left = dict[str, str](), [receipt]
        while left:
            new = {
                k: digest
                for k, digest in self._direct_sources(left.pop()).items()
                if k not in found
            }
            found |= new
            left += filter(None, (self._find(key, SOURCE_STAGES) for key in new))
        return found

    def outdates(self, receipt: Receipt) -> bool:
        version = receipt.key, str(receipt.run.get("finished"))
        if version not in self._outdated:
            self._outdated[version] = (
                any(self._has_changed(*source) for source in self._direct_sources(receipt).items())
                or (receipt.stage == "success" and any(map(self._differs, receipt.inputs.values())))
                or changed_file(receipt) is not None
            )
        return self._outdated[version]

    def _has_changed(self, key: str, digest: str) -> bool:
        now = self._find(key, SOURCE_STAGES)
        if now is None or not _is_source(now):
            return False
        return digest not in (source_digest(now), now.digest) or self.outdates(now)

    def _differs(self, read: dict[str, Any]) -> bool:
        """Returns whether an input's bytes have changed.

        A success check holds only for those bytes.
        """
        now = self._find(read["key"], None)
        # A local file has the same key as a download of the same bytes, but a plain sha256 as
        # digest.
        return now is not None and read["digest"] not in (
            now.digest,
            *(each["sha256"] for each in now.outputs.values()),
        )

    def _direct_sources(self, receipt: Receipt) -> Sources:
        found: Sources = {}
        for read in receipt.inputs.values():
            found |= read[SOURCES] if SOURCES in read else self._traced(read, receipt)
        return found

    def _traced(self, read: dict[str, Any], reader: Receipt) -> Sources:
        """Derives an input's sources from its receipt, since 0.1.0 receipts do not list them."""
        if not (earlier := self._find(read["key"], None)):
            return {read["key"]: read["digest"]}
        is_same = earlier.digest == read["digest"]
        if _is_source(earlier, reader.stage):
            is_same = is_same or source_digest(earlier) != earlier.digest
            return {earlier.key: source_digest(earlier) if is_same else read["digest"]}
        if earlier.key not in self._sources:
            self._sources[earlier.key] = self._direct_sources(earlier)

        def is_younger(key: str) -> bool:
            source = self._find(key, SOURCE_STAGES)
            return source is not None and source.run["finished"] > reader.run["finished"]

        sources = self._sources[earlier.key]
        return {key: "" if not is_same and is_younger(key) else sources[key] for key in sources}


def _is_source(receipt: Receipt, reader: str = "") -> bool:
    if receipt.stage == "download":
        return not receipt.settings.keys() & {"sha256", "sha1", "md5"}
    # As with data, initial weights that only round differently cause no retraining.
    return receipt.stage in SOURCE_STAGES and not receipt.stage == reader == "train"


def file_record(path: Path) -> dict[str, Any]:
    status = path.stat()
    seen = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "ctime_ns": status.st_ctime_ns}
    return seen | {"sha256": _digest(path, *seen.values())}


def files_read(receipt: Receipt) -> dict[str, dict[str, Any]]:
    """Returns the files that this task's command, or an ancestor's, mentioned by path.

    They are copied forward because the ancestor's receipt may be purged.
    """
    records = (*receipt.inputs.values(), receipt.run)
    return {name: was for each in records for name, was in each.get(FILES_READ, {}).items()}


def changed_file(receipt: Receipt) -> str | None:
    return first_changed(files_read(receipt))


def first_changed(files: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Returns a file whose content has changed. A missing file is assumed to be archived."""
    for name, was in files.items():
        with suppress(OSError):
            now = Path(name).stat()
            is_touched = (now.st_mtime_ns, now.st_ctime_ns) != (was["mtime_ns"], was["ctime_ns"])
            if now.st_size != was["size"] or (
                is_touched and file_record(Path(name))["sha256"] != was["sha256"]
            ):
                return name
    return None


@lru_cache(4096)
def _digest(path: Path, *_signature: int) -> str:
    return durable.file_digest(path)
