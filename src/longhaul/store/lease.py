"""A lease: a lock that expires when its owner dies.

File locks are not reliable on every shared file system, so a lease is a folder of numbered claim
files, and the highest number holds it. The owner renews the claim's mtime as a heartbeat. Once the
owner is known to be dead, or its heartbeat has stopped, anyone may claim the next number. Creating
that file is exclusive, so only one contender wins.
"""

import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from longhaul import durable, slurm
from longhaul.errors import LonghaulError
from longhaul.preemption import Paused
from longhaul.store.folders import entries
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

VERSION = 1
# Twice the minute for which an NFS client may cache a file's times.
SILENT_AFTER_S = 120.0
RENEWALS_PER_SILENCE = 12
# Lustre timestamps a file by the clock of the node that touches it, so a claim may look older or
# younger than it is. Within this clock skew, a contender also waits to see some renewals missed.
MAX_CLOCK_SKEW_S, RENEWALS_MISSED = 600.0, 3
CLAIM = re.compile(r"([0-9]+)\.claim")
POLL_S = 0.5
ASK_SLURM_EVERY_S = 30


@dataclass(frozen=True)
class Owner:
    """The process that holds a lease. All fields are None while its claim is being written."""

    pid: int | None = None
    host: str | None = None
    job: str | None = None

    def __str__(self) -> str:
        if self.pid is None:
            return "a job that is just starting"
        return f"process {self.pid} on {self.host}" + (f" (job {self.job})" if self.job else "")


class Lease:
    def __init__(self, folder: Path, attempt: int) -> None:
        self.attempt = attempt
        self._folder = folder

    def check(self) -> None:
        """Raises if another job has taken the lease. Call this before renaming any shared file."""
        if _latest_attempt(self._folder) != self.attempt:
            raise LonghaulError(
                f"{self._folder}: this job was silent for so long that another took over its "
                "task, so it stops here. Run the same command again."
            )


@contextmanager
def leased(
    folder: Path,
    silent_after_s: float = SILENT_AFTER_S,
    should_stop: Callable[[], bool] = lambda: False,
    *,
    owner_is: str = "at work on the same task",
) -> Iterator[Lease]:
    """Holds the lease in `folder`, waiting for as long as a live owner has it.

    `owner_is` says what that owner is doing, for the message that is logged while waiting.
    """
    attempt = _acquire(folder, silent_after_s, should_stop, owner_is)
    claim = _claim_path(folder, attempt)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(silent_after_s / RENEWALS_PER_SILENCE):
            # A transient file server error must not stop the heartbeat.
            with suppress(OSError):
                os.utime(claim)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield Lease(folder, attempt)
    finally:
        released.set()
        renewer.join()
        _release(claim)


def holder(folder: Path, silent_after_s: float = SILENT_AFTER_S) -> str | None:
    """Describes the lease's live owner, if it has one."""
    owner = living_owner(folder, silent_after_s=silent_after_s)
    return str(owner) if owner else None


def living_owner(
    folder: Path,
    now_s: float | None = None,
    silent_after_s: float = SILENT_AFTER_S,
    *,
    ask_slurm: bool = True,
) -> Owner | None:
    """Returns the lease's live owner.

    Given `now_s`, it writes nothing; otherwise it touches a file to read the file system's clock.
    """
    latest = _latest_attempt(folder)
    claim = _claim_path(folder, latest)
    return _living_owner(claim, silent_after_s, now_s, ask_slurm=ask_slurm) if latest else None


def _acquire(
    folder: Path, silent_after_s: float, should_stop: Callable[[], bool], owner_is: str
) -> int:
    announced, monitor = None, _HeartbeatMonitor(silent_after_s)
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        latest = _latest_attempt(folder)
        claim = _claim_path(folder, latest)
        owner = _living_owner(claim, silent_after_s + MAX_CLOCK_SKEW_S) if latest else None
        if owner is None or monitor.finds_silent(claim):
            if _claim(folder, latest + 1):
                return latest + 1
            continue
        if owner != announced:
            log.info("Waiting for %s, which is %s.", owner, owner_is)
            announced = owner
        if should_stop():
            raise Paused
        time.sleep(min(POLL_S, silent_after_s / RENEWALS_PER_SILENCE))


class _HeartbeatMonitor:
    """Measures how long a claim has gone without renewal, by this process's own clock."""

    def __init__(self, silent_after_s: float) -> None:
        self._silent_after_s, self._since_s = silent_after_s, 0.0
        self._seen: tuple[Path, float] | None = None

    def finds_silent(self, claim: Path) -> bool:
        renewed_s = _renewed_s(claim)
        if self._seen != (claim, renewed_s):
            self._seen, self._since_s = (claim, renewed_s), time.monotonic()
        share = (time.monotonic() - self._since_s) / self._silent_after_s
        return share > 1 or (
            share > RENEWALS_MISSED / RENEWALS_PER_SILENCE
            and file_system_time_s(claim.parent) - renewed_s > self._silent_after_s
        )


def _claim(folder: Path, attempt: int) -> bool:
    path = _claim_path(folder, attempt)
    try:
        _create_atomically(path)
    except FileExistsError:
        return False
    # A slow contender can re-create a number that a later owner has already deleted.
    if _latest_attempt(folder) != attempt:
        path.unlink(missing_ok=True)
        return False
    for older in _attempts(folder):
        if older < attempt:
            # Another user's claim may not be deletable, and does no harm.
            with suppress(OSError):
                _claim_path(folder, older).unlink()
    return True


def _create_atomically(path: Path) -> None:
    """Creates a claim exclusively. With hard links, it appears atomically with its content."""
    draft = _scratch_path(path.parent)
    content = json.dumps(stamp("claim", VERSION) | _this_process()).encode()
    try:
        draft.write_bytes(content)
        durable.flush(draft)
        try:
            os.link(draft, path)
        except OSError:
            # NFS may report that a link failed although it succeeded, after a retransmission.
            durable.refresh(draft)
            if draft.stat().st_nlink != 2:
                _create_in_place(path, content)
    except OSError as error:
        error.filename = str(path.parent)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def _create_in_place(path: Path, content: bytes) -> None:
    path.touch(exist_ok=False)
    try:
        path.write_bytes(content)
    except OSError:
        # Otherwise an empty claim would hold the lease until it expired.
        _release(path)
        raise


def _release(claim: Path) -> None:
    """Frees a claim by setting its mtime to zero, which works even on a full disk."""
    with suppress(OSError):
        os.utime(claim, (0, 0))


def _renewed_s(claim: Path) -> float:
    """Returns a claim's mtime, or zero if it has been released or deleted."""
    try:
        return durable.retry_stale(os.stat, claim).st_mtime
    except FileNotFoundError:
        return 0.0


def _living_owner(
    claim: Path, silent_after_s: float, now_s: float | None = None, *, ask_slurm: bool = True
) -> Owner | None:
    """Returns the claim's owner, unless it is dead, has expired or has released it."""
    # Opening the file first makes an NFS client refresh its times.
    record, renewed_s = durable.read_json(claim), _renewed_s(claim)
    if not renewed_s or (now_s or file_system_time_s(claim.parent)) - renewed_s > silent_after_s:
        return None
    if record is None:
        return Owner()
    owner = unstamp(record, "claim", VERSION, claim)
    if owner["machine"] == _machine():
        started_s = _started_s(owner["pid"])
        if started_s is None or abs(started_s - owner["started_s"]) > 2:
            return None
    job = owner.get("job")
    if job and ask_slurm and _allocation_ended(**job, period=time.monotonic() // ASK_SLURM_EVERY_S):
        return None
    return Owner(owner["pid"], owner["host"], job["id"] if job else None)


@lru_cache(64)
def _allocation_ended(cluster: str, id: str, restarts: int, period: float) -> bool:
    """Returns whether SLURM has ended that allocation. The answer is cached for one `period`."""
    try:
        if cluster != slurm.cluster_name():
            return False
        if id == slurm.own_job_id():
            return restarts < _restarts()
        job = slurm.find(id)
    except slurm.CommandError:
        return False
    # A site may hide other users' jobs, so an unlisted job's lease is left to expire.
    return job is not None and (job.has_ended or job.state == "PENDING")


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def file_system_time_s(folder: Path) -> float:
    """Returns the time by the clock that timestamps this host's files: on NFS, the server's."""
    probe = _scratch_path(folder)
    probe.touch()
    try:
        return probe.stat().st_mtime
    finally:
        probe.unlink()


def _this_process() -> dict[str, Any]:
    pid, cluster = os.getpid(), os.environ.get("SLURM_CLUSTER_NAME")
    job = {"cluster": cluster, "id": slurm.own_job_id(), "restarts": _restarts()}
    return {
        "job": job if cluster and job["id"] else None,
        "host": socket.gethostname(),
        "machine": _machine(),
        "pid": pid,
        "started_s": _started_s(pid),
    }


def _machine() -> str:
    """Identifies this PID namespace. The host name is not enough, since containers may share it."""
    # The user is part of it, since /proc may hide other users' processes.
    name = f"{os.getuid()}@{socket.gethostname()}"
    try:
        return f"{name} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return name


def _started_s(pid: int) -> float | None:
    """Returns a process's start in seconds since boot, which detects a reused PID."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


def _latest_attempt(folder: Path) -> int:
    return max(_attempts(folder), default=0)


def _attempts(folder: Path) -> list[int]:
    try:
        return [int(found[1]) for found in map(CLAIM.fullmatch, entries(folder)) if found]
    except PermissionError:
        return []


def _claim_path(folder: Path, attempt: int) -> Path:
    return folder / f"{attempt}.claim"


def _scratch_path(folder: Path) -> Path:
    return folder / f".{os.urandom(8).hex()}"
