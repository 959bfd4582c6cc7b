"""Digests of local files, remembered so that a dry run does not read terabytes again."""

import time
from contextlib import suppress
from pathlib import Path

from longhaul import durable
from longhaul.schema import checksum

# Where they are kept, in a project's state folder.
DIGESTS = "digests"
# A file can change twice within one tick of a file system's clock, and keep its times.
SETTLED_AFTER_S = 2.0


def remembered_digest(path: Path, memory: Path, algorithm: str = "sha256") -> str:
    """The file's digest, read again only when its size, times or inode have changed."""
    before, note = signature(path), _note(path, memory, algorithm)
    known = durable.read_json(note)
    if known and known.get("signature") == before:
        return str(known["digest"])
    settled = time.time() - path.stat().st_ctime > SETTLED_AFTER_S
    digest = durable.file_digest(path, algorithm)
    trusted = before if settled and signature(path) == before else None
    # Forgetting costs only time.
    with suppress(OSError):
        durable.write_json(note, {"signature": trusted, "digest": digest})
    return digest


def last_digest(path: Path, memory: Path) -> str | None:
    """The sha256 that a file had when it was last seen."""
    known = durable.read_json(_note(path, memory, "sha256"))
    return known.get("digest") if known else None


def _note(path: Path, memory: Path, algorithm: str) -> Path:
    return memory / f"{checksum([str(path), algorithm])[:32]}.json"


def signature(path: Path) -> list[int]:
    # The change time catches an edit whose modification time was set back.
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
