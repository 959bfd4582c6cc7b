"""Caches the digests of local files, so that a dry run does not reread terabytes."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.schema import checksum
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "digest", 1
# The cache's folder, within a project's state folder.
DIGESTS = "digests"
# A file can change twice within one tick of the file system's clock, and keep its times.
SETTLED_AFTER_S = 2.0
LONG_READ_BYTES = 2**28

# Each is called before a file of that size is hashed.
before_long_read: list[Callable[[], None]] = []
# In-memory entries for each cache folder that must not be written to.
_in_memory: dict[Path, dict[str, dict[str, Any]]] = {}


def cache_in_memory_only(cache_dir: Path) -> None:
    _in_memory.setdefault(cache_dir, {})


def read_cache_entry(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    stored = _in_memory.get(path.parent, {}).get(path.name) or durable.read_json(path)
    # Treat a file of another format as a cache miss.
    is_ours = stored and stored.get("format") == stamp(kind, version)["format"]
    return unstamp(stored, kind, version, path) if is_ours else None


def write_cache_entry(path: Path, kind: str, version: int, entry: dict[str, Any]) -> None:
    if path.parent in _in_memory:
        _in_memory[path.parent][path.name] = stamp(kind, version) | entry
        return
    # A lost cache entry only costs time.
    with suppress(OSError):
        durable.write_json(path, stamp(kind, version) | entry)


def cached_digest(path: Path, cache_dir: Path, algorithm: str = "sha256") -> str:
    """Returns a file's digest, rereading it only if its size, times or inode have changed."""
    durable.refresh(path)
    before, entry = signature(path), _entry_path(path, cache_dir, algorithm)
    known = read_cache_entry(entry, KIND, VERSION)
    if known and known.get("signature") == before:
        return str(known["digest"])
    for call in before_long_read if before[0] >= LONG_READ_BYTES else ():
        call()
    settled = time.time() - path.stat().st_ctime > SETTLED_AFTER_S
    digest = durable.file_digest(path, algorithm)
    trusted = before if settled and signature(path) == before else None
    write_cache_entry(entry, KIND, VERSION, {"signature": trusted, "digest": digest})
    return digest


def last_digest(path: Path, cache_dir: Path) -> str | None:
    """Returns the sha256 that a file had when it was last seen."""
    known = read_cache_entry(_entry_path(path, cache_dir, "sha256"), KIND, VERSION)
    return known.get("digest") if known else None


def _entry_path(path: Path, cache_dir: Path, algorithm: str) -> Path:
    return cache_dir / f"{checksum([str(path), algorithm])[:32]}.json"


def signature(path: Path | str) -> list[int]:
    # The change time catches an edit whose modification time was set back.
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
