"""Downloads many files in parallel, over a limited number of keep-alive connections per host."""

import heapq
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Generic, Self, TypeVar

from longhaul.fetch.lists.reading import ListEntry
from longhaul.fetch.mirrors import Mirror, MirrorError, TransientError
from longhaul.fetch.settings import MAX_CONNECTIONS
from longhaul.fetch.sources import Sources

# Once this many files per connection are waiting for a retry, no new file is started. So a host
# that is down gets a few dozen requests, not the whole list.
MAX_WAITING_PER_CONNECTION = 4
POLL_S = 0.1
GRACE_S = 1.0

T = TypeVar("T")


class _HostQueue:
    """One host's remaining files: those not yet tried, and those waiting for a retry."""

    def __init__(self, max_waiting: int, stopped: threading.Event) -> None:
        self.untried: deque[ListEntry] = deque()
        self._waiting: list[tuple[float, ListEntry, Mirror]] = []
        self._max_waiting, self._stopped = max_waiting, stopped
        self._paused_until_s = 0.0
        self._lock = threading.Lock()

    def take(self) -> tuple[ListEntry, Mirror] | None:
        while not self._stopped.is_set():
            with self._lock:
                if not self.untried and not self._waiting:
                    break
                if (now_s := monotonic()) >= self._paused_until_s:
                    if self._waiting and self._waiting[0][0] <= now_s:
                        return heapq.heappop(self._waiting)[1:]
                    if self.untried and len(self._waiting) < self._max_waiting:
                        entry = self.untried.popleft()
                        return entry, Mirror(entry.url)
            self._stopped.wait(POLL_S)
        return None

    def put_back(self, entry: ListEntry, mirror: Mirror, *, pause_host: bool) -> None:
        with self._lock:
            heapq.heappush(self._waiting, (mirror.ready_at_s, entry, mirror))
            if pause_host:
                self._paused_until_s = max(self._paused_until_s, mirror.ready_at_s)


class DownloadPool(Generic[T]):
    """Worker threads that each `fetch` one file after another. Use it as a context manager.

    They are daemon threads, so that stopping does not wait for an unresponsive server.
    """

    def __init__(
        self,
        files: Sequence[ListEntry],
        fetch: Callable[[Sources, ListEntry], T],
        connect: Callable[[], AbstractContextManager[Sources]],
        *,
        connections: int,
        retries: int,
    ) -> None:
        self._fetch, self._connect, self._retries, self._left = fetch, connect, retries, len(files)
        self._stopped = threading.Event()
        self._results: queue.SimpleQueue[tuple[ListEntry, T | str] | Exception] = (
            queue.SimpleQueue()
        )
        hosts: dict[str, _HostQueue] = {}
        for entry in files:
            if entry.host not in hosts:
                hosts[entry.host] = _HostQueue(
                    MAX_WAITING_PER_CONNECTION * connections, self._stopped
                )
            hosts[entry.host].untried.append(entry)
        # Each slot is one connection. Every host gets its first before any gets a second.
        slots = [[host] * min(connections, len(host.untried)) for host in hosts.values()]
        self._slots = deque(h for each in itertools.zip_longest(*slots) for h in each if h)
        self._threads = [
            threading.Thread(target=self._run, daemon=True)
            for _ in range(min(len(self._slots), MAX_CONNECTIONS))
        ]

    def results(self, on_poll: Callable[[], None]) -> Iterator[tuple[ListEntry, T | str]]:
        """Yield each file with `fetch`'s result or an error message. `on_poll` may raise."""
        while self._left:
            on_poll()
            with suppress(queue.Empty):
                result = self._results.get(timeout=POLL_S)
                if isinstance(result, Exception):
                    raise result
                self._left -= 1
                yield result

    def late_results(self) -> Iterator[tuple[ListEntry, T | str]]:
        """Yield the results that arrived after `results` was stopped."""
        while not self._results.empty():
            if not isinstance(result := self._results.get(), Exception):
                yield result

    def _run(self) -> None:
        try:
            while host := self._next_slot():
                with self._connect() as sources:
                    while item := host.take():
                        self._attempt(host, sources, *item)
        except Exception as error:
            self._results.put(error)

    def _next_slot(self) -> _HostQueue | None:
        with suppress(IndexError):
            return None if self._stopped.is_set() else self._slots.popleft()
        return None

    def _attempt(
        self, host: _HostQueue, sources: Sources, entry: ListEntry, mirror: Mirror
    ) -> None:
        try:
            self._results.put((entry, self._fetch(sources, entry)))
        except TransientError as error:
            mirror.postpone(error, self._retries, monotonic())
            if mirror.is_given_up:
                self._results.put((entry, mirror.cause))
            else:
                # Retry-After applies to the whole server.
                host.put_back(entry, mirror, pause_host=error.retry_after_s > 0)
        except MirrorError as error:
            self._results.put((entry, str(error)))

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        deadline_s = monotonic() + GRACE_S
        for thread in self._threads:
            thread.join(max(deadline_s - monotonic(), 0))
