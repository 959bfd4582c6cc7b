"""A partly downloaded file and the record of its source. Both survive a kill."""

import errno
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import NonNegativeInt, TypeAdapter

from longhaul import durable
from longhaul.fetch.addresses import fingerprint, public_address
from longhaul.fetch.checksums import Expected, Verifier
from longhaul.fetch.resuming import Resume, Version, plan_resume
from longhaul.preemption import Preemption
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "download", 1
PARTIAL_NAME = "download.part"
STATE_NAME = "download.json"
SAVE_EVERY_S = 2.0
FIRST_SAVE_BYTES = 32 << 10


@dataclass(frozen=True)
class State:
    address: str = ""
    fingerprint: str = ""
    version: Version = field(default_factory=Version)
    # The length at the last fsync. After a node crash, bytes beyond it may be garbage.
    flushed: NonNegativeInt = 0


_STATE = TypeAdapter(State)


def read_state(work: Path) -> State:
    stored = durable.read_json(work / STATE_NAME) or {}
    if "format" not in stored:
        return State()
    try:
        return _STATE.validate_python(unstamp(stored, KIND, VERSION, work / STATE_NAME))
    except (KeyError, TypeError, ValueError):
        return State()


def resumable_bytes(work: Path, expected: Expected) -> int:
    """Return how many bytes of the partial file a download can resume from."""
    path = work / PARTIAL_NAME
    state, found = read_state(work), path.stat().st_size if path.exists() else 0
    trusted = found if expected.checksums else state.flushed
    is_too_long = expected.size is not None and trusted > expected.size
    return 0 if trusted > found or is_too_long else trusted


class PartialFile:
    """The bytes downloaded so far, hashed as they arrive. Use it as a context manager."""

    def __init__(self, work: Path, expected: Expected, label: str, preemption: Preemption) -> None:
        work.mkdir(parents=True, exist_ok=True)
        durable.remove_unfinished(work)
        self._work, self._path, self._expected = work, work / PARTIAL_NAME, expected
        self._file: BinaryIO | None = None
        self._preemption, self._saved_size, self._saved_at_s = preemption, 0, time.monotonic()
        self.state = read_state(work)
        self.verifier = Verifier(expected)
        # The URL of each segment of the file; None for a segment left by an earlier process.
        self.segments: list[str | None] = []
        self.restarts = 0
        self._load_existing(label)

    @property
    def size(self) -> int:
        return self.verifier.size

    @property
    def is_complete(self) -> bool:
        """Whether an earlier process downloaded the whole file, but stopped before the rename."""
        has_ended = bool(self._expected.checksums) or self.size == self.state.version.size
        return has_ended and bool(self.size and self.state.address) and not self.verifier.problem()

    def is_from(self, url: str) -> bool:
        return self.size > 0 and self.state.fingerprint == fingerprint(url)

    def resume_from(self, url: str) -> Resume | None:
        return plan_resume(
            self.size,
            self.state.version,
            same_source=self.is_from(url),
            has_checksum=bool(self._expected.checksums),
        )

    def begin(self, url: str, version: Version, start: int) -> None:
        """Prepare to append bytes from `url`. `start` is 0 or the current size."""
        if start == 0:
            self.discard()
        self._write_state(State(public_address(url), fingerprint(url), version, self.state.flushed))
        self.segments.append(url)
        self._close()
        self._file = self._path.open("r+b" if start else "wb")
        self._file.seek(start)

    def append(self, chunk: bytes) -> None:
        assert self._file is not None
        self._file.write(chunk)
        self._file.flush()
        self.verifier.add(chunk)
        # Also save whenever the size doubles, so that an early kill loses at most half.
        has_doubled = self.size >= max(2 * self._saved_size, FIRST_SAVE_BYTES)
        if has_doubled or time.monotonic() - self._saved_at_s >= SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        """Flush the file and record its length, unless a checksum will verify it anyway."""
        if self.size > self.state.flushed and not self._expected.checksums:
            durable.flush(self._path)
            self._write_state(replace(self.state, flushed=self.size))
        # Report progress only if the next attempt could resume from these bytes.
        can_resume = self._expected.checksums or self.state.version.validator
        if self.size > self._saved_size and can_resume and not self.restarts:
            self._preemption.saved(self.size)
        self._saved_size, self._saved_at_s = self.size, time.monotonic()

    def discard(self) -> None:
        self._close()
        self._path.unlink(missing_ok=True)
        (self._work / STATE_NAME).unlink(missing_ok=True)
        self.restarts += self.size > 0
        self.state, self.verifier, self.segments = State(), Verifier(self._expected), []
        self._saved_size = 0

    def publish(self, target: Path, guard: Callable[[], None] | None) -> None:
        """Move the file to `target`. The record stays, so a later call can report the URL."""
        self.save()
        self._close()
        target.parent.mkdir(parents=True, exist_ok=True)
        durable.flush(self._path)
        if guard:
            guard()
        try:
            durable.rename(self._path, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with durable.replacing(target, guard) as temporary:
                shutil.copyfile(self._path, temporary)
            self._path.unlink()
        durable.flush(target.parent)

    def _load_existing(self, label: str) -> None:
        trusted = resumable_bytes(self._work, self._expected)
        if not trusted:
            self.discard()
            return
        os.truncate(self._path, trusted)
        self.verifier.add_file(self._path, f"{label} (checking)", self._preemption)
        self._saved_size = trusted
        self.segments.append(None)

    def _write_state(self, state: State) -> None:
        durable.write_json(self._work / STATE_NAME, stamp(KIND, VERSION) | asdict(state))
        self.state, self._saved_at_s = state, time.monotonic()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
