"""Asking for many files at once, over a bounded number of kept connections to each host."""

import heapq
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Generic, Self, TypeVar

from longhaul.fetch.lists.reading import Listed
from longhaul.fetch.mirrors import Mirror, MirrorError, TransientError
from longhaul.fetch.settings import MOST_CONNECTIONS
from longhaul.fetch.sources import Sources

# With this many files for each connection waiting to be tried again, no new one is begun: a host
# that is down gets a few dozen requests, not the whole list.
WAITING_EACH = 4
POLL_S = 0.1
GRACE_S = 1.0

T = TypeVar("T")


class _Host:
    """What is left to ask of one host, and when."""

    def __init__(self, most_waiting: int, stopped: threading.Event) -> None:
        self.fresh: deque[Listed] = deque()
        self._waiting: list[tuple[float, Listed, Mirror]] = []
        self._most_waiting, self._stopped = most_waiting, stopped
        self._quiet_until_s = 0.0
        self._lock = threading.Lock()

    def take(self) -> tuple[Listed, Mirror] | None:
        while not self._stopped.is_set():
            with self._lock:
                if not self.fresh and not self._waiting:
                    break
                if (now_s := monotonic()) >= self._quiet_until_s:
                    if self._waiting and self._waiting[0][0] <= now_s:
                        return heapq.heappop(self._waiting)[1:]
                    if self.fresh and len(self._waiting) < self._most_waiting:
                        listed = self.fresh.popleft()
                        return listed, Mirror(listed.url)
            self._stopped.wait(POLL_S)
        return None

    def put_back(self, listed: Listed, mirror: Mirror, *, holds_all: bool) -> None:
        with self._lock:
            heapq.heappush(self._waiting, (mirror.ready_at_s, listed, mirror))
            if holds_all:
                self._quiet_until_s = max(self._quiet_until_s, mirror.ready_at_s)


class Lanes(Generic[T]):
    """Threads that each `fetch` one file after another. Use it as a context manager.

    They are daemons, so that a stop need not wait for a server that has gone silent.
    """

    def __init__(
        self,
        files: Sequence[Listed],
        fetch: Callable[[Sources, Listed], T],
        connect: Callable[[], AbstractContextManager[Sources]],
        *,
        connections: int,
        retries: int,
    ) -> None:
        self._fetch, self._connect, self._retries, self._left = fetch, connect, retries, len(files)
        self._stopped = threading.Event()
        self._results: queue.SimpleQueue[tuple[Listed, T | str] | Exception] = queue.SimpleQueue()
        hosts: dict[str, _Host] = {}
        for listed in files:
            if listed.host not in hosts:
                hosts[listed.host] = _Host(WAITING_EACH * connections, self._stopped)
            hosts[listed.host].fresh.append(listed)
        # Each turn is one connection. Every host gets its first before any gets a second.
        turns = [[host] * min(connections, len(host.fresh)) for host in hosts.values()]
        self._turns = deque(h for each in itertools.zip_longest(*turns) for h in each if h)
        self._threads = [
            threading.Thread(target=self._run, daemon=True)
            for _ in range(min(len(self._turns), MOST_CONNECTIONS))
        ]

    def results(self, meanwhile: Callable[[], None]) -> Iterator[tuple[Listed, T | str]]:
        """Each file, with what `fetch` gave or why it was given up. `meanwhile` may raise."""
        while self._left:
            meanwhile()
            with suppress(queue.Empty):
                result = self._results.get(timeout=POLL_S)
                if isinstance(result, Exception):
                    raise result
                self._left -= 1
                yield result

    def late_results(self) -> Iterator[tuple[Listed, T | str]]:
        """Those that came in after a stop."""
        while not self._results.empty():
            if not isinstance(result := self._results.get(), Exception):
                yield result

    def _run(self) -> None:
        try:
            while host := self._next_turn():
                with self._connect() as sources:
                    while wish := host.take():
                        self._attempt(host, sources, *wish)
        except Exception as error:
            self._results.put(error)

    def _next_turn(self) -> _Host | None:
        with suppress(IndexError):
            return None if self._stopped.is_set() else self._turns.popleft()
        return None

    def _attempt(self, host: _Host, sources: Sources, listed: Listed, mirror: Mirror) -> None:
        try:
            self._results.put((listed, self._fetch(sources, listed)))
        except TransientError as error:
            mirror.postpone(error, self._retries, monotonic())
            if mirror.is_given_up:
                self._results.put((listed, mirror.cause))
            else:
                # Retry-After speaks for the whole server.
                host.put_back(listed, mirror, holds_all=error.retry_after_s > 0)
        except MirrorError as error:
            self._results.put((listed, str(error)))

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        deadline_s = monotonic() + GRACE_S
        for thread in self._threads:
            thread.join(max(deadline_s - monotonic(), 0))
