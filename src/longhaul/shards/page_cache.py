"""Tells whether files fit in the page cache and are being read from disk, and reads ahead."""

import ctypes
import mmap
import resource
import threading
import time
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from longhaul.shards import free_memory
from longhaul.shards.format import Indices

COLD_FOR_S = 1.0
# Linux cuts one piece of advice down to the device's read-ahead, which is this much by default.
MAX_ADVICE_BYTES = 2**17
READ_AHEAD_STEP_BYTES = 2**23
MADV_POPULATE_READ = 22

# Unlike mmap.madvise, this releases the GIL.
madvise = ctypes.CDLL(None).madvise
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fits(size: int) -> bool:
    """Return whether `size` bytes fit in half of the free memory, of the node and of the cgroup."""
    frees = (free_memory.node_memory_free(), free_memory.cgroup_memory_free())
    return all(free is None or size <= free / 2 for free in frees)


class DiskReads:
    """Watches this process's reads from disk, so that a warm cache is not slowed by advice.

    mincore() would be exact, but it reports all pages of another user's file as cached.
    """

    def __init__(self) -> None:
        self._count, self._until_s = _disk_reads(), 0.0

    def are_recent(self) -> bool:
        count, now_s = _disk_reads(), time.monotonic()
        if count != self._count:
            self._count, self._until_s = count, now_s + COLD_FOR_S
        return now_s < self._until_s


def _disk_reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def merged(starts: Indices, stops: Indices) -> list[tuple[int, int]]:
    """Return the pages that n > 0 ranges of addresses touch, as sorted ranges that are apart."""
    order = starts.argsort()
    starts = starts[order] & -mmap.PAGESIZE
    stops = -(-np.maximum.accumulate(stops[order]) & -mmap.PAGESIZE)
    gaps = starts[1:] > stops[:-1]
    firsts, lasts = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def will_need(start: int, stop: int) -> None:
    """Start reading a range of a mapped file, without waiting for it. Only a hint: never fails."""
    for address in range(start & -mmap.PAGESIZE, stop, MAX_ADVICE_BYTES):
        madvise(address, min(MAX_ADVICE_BYTES, stop - address), mmap.MADV_WILLNEED)


def load(start: int, stop: int) -> None:
    """Read a long range of a mapped file. Also a hint: a truncated file raises no SIGBUS here."""
    start &= -mmap.PAGESIZE
    # Page faults read huge pages, but MADV_WILLNEED reads small ones, which slows every later copy.
    # A kernel before 5.14 refuses this call, and has no huge pages to lose.
    if madvise(start, stop - start, MADV_POPULATE_READ):
        will_need(start, stop)


class ReadAhead:
    """Loads ranges in turn, on a thread that ends when they are done or this object is dropped."""

    def __init__(self) -> None:
        self._ranges: deque[tuple[int, int]] = deque()
        self._is_running = threading.Lock()
        weakref.finalize(self, self._ranges.clear)

    def add(self, start: int, stop: int) -> None:
        steps = range(start, stop, READ_AHEAD_STEP_BYTES)
        self._ranges.extend([(at, min(at + READ_AHEAD_STEP_BYTES, stop)) for at in steps])
        if not self._is_running.locked():
            # A daemon, so that the process does not wait for it at exit.
            state = (self._ranges, self._is_running)
            threading.Thread(None, _load_all, "longhaul-read-ahead", state, daemon=True).start()


def _load_all(ranges: deque[tuple[int, int]], is_running: threading.Lock) -> None:
    # Looks again after the release, since `add` starts no thread while the lock is held.
    while ranges and is_running.acquire(blocking=False):
        with suppress(IndexError):
            while True:
                load(*ranges.popleft())
        is_running.release()
