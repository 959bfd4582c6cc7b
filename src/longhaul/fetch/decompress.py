"""Extracts an archive or compressed file into a folder, atomically and within size limits."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.fetch.archives import recognise
from longhaul.fetch.compression import Stream, UnpackError
from longhaul.fetch.settings import MAX_MEMBERS
from longhaul.fetch.unpacking.attempt import Attempt
from longhaul.fetch.unpacking.budget import Budget
from longhaul.fetch.unpacking.checkpoints import Checkpoints
from longhaul.fetch.unpacking.names import SOURCE
from longhaul.fetch.unpacking.walk import Unpacker
from longhaul.preemption import Preemption
from longhaul.progress import Progress

log = logging.getLogger(__name__)

# The default limit, if max_expanded_gb is not set: 1000 times the source, but at least 1 GiB.
MAX_EXPANSION, ALWAYS_ALLOWED_BYTES = 1000, 2**30


def is_packed(path: Path) -> bool:
    """Return whether the file is an archive or compressed, even if damaged or unsupported."""
    with path.open("rb") as file:
        return recognise(Stream(iter(lambda: file.read(4096), b""), SOURCE)) is not None


def decompress(
    source: Path,
    target: Path,
    work: Path,
    *,
    label: str,
    identity: str | None = None,
    max_bytes: int | None = None,
    max_members: int = MAX_MEMBERS,
    guard: Callable[[], None] = lambda: None,
    preemption: Preemption | None = None,
) -> dict[str, str]:
    """Extract `source`, and any archives nested in it, into the folder `target`.

    Returns each file's sha256 by its path relative to `target`. Files are staged in `work`, which
    must be on the same file system and used by one call at a time. A call resumes an earlier one
    with the same `identity`, a digest of the source. `guard` is called before anything is saved,
    and can raise to prevent it. `label` is the config key that errors name.
    """
    size, preemption = source.stat().st_size, preemption or Preemption()
    if max_bytes is None:
        max_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size)
    budget = Budget(label, max_bytes, max_members)
    attempt = Attempt(work, target, identity or uuid.uuid4().hex, label)
    preemption.begin(done := attempt.state.bytes, "bytes")
    if done:
        log.info("%s: resuming with %s bytes unpacked", label, f"{done:,}")
    try:
        if attempt.state.renames is None:
            checkpoints = Checkpoints(attempt, budget, preemption, guard)
            with source.open("rb") as file, Progress(f"{label}: decompressing", size, "B") as bar:
                Unpacker(file, checkpoints, budget, bar).unpack_source()
        return attempt.publish(guard)
    except UnpackError as error:
        attempt.remove()
        raise LonghaulError(f"{label}: {error}") from None
