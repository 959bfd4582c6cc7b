"""Tries on the store's file system what jobs rely on."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from longhaul import durable
from longhaul.maintenance.doctor.findings import FAILED, OK, WARNING, Finding
from longhaul.maintenance.sizes import format_size
from longhaul.store.lease import MAX_CLOCK_SKEW_S, file_system_time_s, holder, leased
from longhaul.store.os_errors import describe_os_error

# Below the first, hardly a checkpoint fits. Below the second, few datasets do.
TOO_LITTLE_BYTES, LITTLE_BYTES = 10**8, 10**10
# Enough to be refused by a quota that is used up, which the free space does not show.
TRIAL_BYTES = 2**20
LOCAL_FILE_SYSTEMS = {"tmpfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs"}


def check_store(store: Path) -> Iterator[Finding]:
    folder = _nearest_existing(store)
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=folder) as scratch:
            with durable.replacing(Path(scratch, "trial")) as temporary:
                temporary.write_bytes(os.urandom(TRIAL_BYTES))
            yield _locking(store, Path(scratch))
            yield from _hard_links(Path(scratch, "trial"))
        yield _free_space(folder)
    except OSError as error:
        error.filename = str(folder)
        yield Finding(FAILED, "store", describe_os_error(error, str(folder)))


def check_shared(folders: Sequence[Path]) -> Iterator[Finding]:
    """This node may export a disk of its own to the others, so a local one is only a warning."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    local = []
    for folder in folders:
        real = folder.resolve()
        kind = next((kinds[each] for each in (real, *real.parents) if each in kinds), None)
        local += [f"{folder} ({kind})"] if kind in LOCAL_FILE_SYSTEMS else []
    if local:
        detail = "These are on this node's own disk. Check that the compute nodes see them:"
        yield Finding(WARNING, "store", "\n".join([detail, *local]))


def _locking(store: Path, scratch: Path) -> Finding:
    """A lease is held by a file's existence and released by its time, and takes no file lock."""
    with leased(scratch / "lease"):
        is_held = holder(scratch / "lease") is not None
    if not is_held or holder(scratch / "lease"):
        fault = "does not keep the times that are set on files, so locks fail. Choose another"
        return Finding(FAILED, "store", f"The file system of {store} {fault}.")
    skew_s = abs(file_system_time_s(scratch) - time.time())
    if skew_s > MAX_CLOCK_SKEW_S:
        fault = f"is {skew_s:,.0f} s from this node's, so a live job's lock may look expired"
        return Finding(WARNING, "store", f"The clock of {store} {fault}. Tell your site.")
    return Finding(OK, "store", f"{store} can be written, and its locks work.")


def _hard_links(file: Path) -> Iterator[Finding]:
    try:
        os.link(file, file.with_name("link"))
    except OSError as error:
        detail = (
            f"It has no hard links ({error.strerror}), so shards are copied, and take more space."
        )
        yield Finding(WARNING, "store", detail)


def _free_space(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    state = FAILED if free < TOO_LITTLE_BYTES else WARNING if free < LITTLE_BYTES else OK
    fix = "" if state == OK else " Try `longhaul gc`, or set `store` to another folder."
    return Finding(
        state, "store", f"{format_size(free)} is free, or less if you have a quota.{fix}"
    )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))
