"""Checkpoints an extraction: decides when to save, and tracks where it can resume."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from longhaul.fetch.unpacking.attempt import Attempt
from longhaul.fetch.unpacking.budget import Budget
from longhaul.fetch.unpacking.state import Contents, State
from longhaul.fetch.unpacking.tree import Tree, in_root
from longhaul.preemption import Durations, Paused, Preemption

SAVE_EVERY_S = 2.0
# Work at least this many times as long as the record takes to write. It lists every file, so for a
# huge archive it is written less often.
WORK_PER_RECORD = 20
MIN_RESTART_GAP_BYTES = 2**20


class Checkpoints:
    """Tracks the read position, and can save on any `tick`, even inside a member."""

    def __init__(
        self, attempt: Attempt, budget: Budget, preemption: Preemption, guard: Callable[[], None]
    ) -> None:
        self._attempt, self._budget, self._preemption, self._guard = (
            attempt,
            budget,
            preemption,
            guard,
        )
        self.place = attempt.state.place
        budget.spend(*self.place.spent)
        self.tree = Tree(attempt.folder, attempt.state, budget, self.tick)
        self._lengths = self._content_lengths()
        self._restarts: deque[tuple[int, int]] = deque()
        self._saves, self._due_s = Durations(), time.monotonic() + SAVE_EVERY_S

    def can_restart_at(self, source_offset: int, offset: int) -> None:
        """Note that a decoder started at `source_offset` would give the bytes from `offset` on."""
        _, last = self._restarts[-1] if self._restarts else self.place.restart
        if offset >= last + MIN_RESTART_GAP_BYTES:
            self._restarts.append((source_offset, offset))

    def reached(self, offset: int) -> None:
        """Note that everything before `offset` has been written, or is in finished members."""
        restart = self.place.restart
        while self._restarts and self._restarts[0][1] <= offset:
            restart = self._restarts.popleft()
        self.place = replace(self.place, offset=offset, restart=restart)

    def spooled(self) -> None:
        self.place = replace(self.place, is_spooled=True, spent=self._spent())

    def finished_member(self) -> None:
        """Note that a member of the outermost archive is finished."""
        self.place = replace(self.place, members=self.place.members + 1, spent=self._spent())
        self._lengths = self._content_lengths()
        self.tick()

    def tick(self) -> None:
        if self._preemption.should_stop(self._saves.slowest_s):
            self._save(self._current_state)
            raise Paused
        if time.monotonic() >= self._due_s:
            self._save(self._current_state)

    def finish(self, renames: list[tuple[str, str]]) -> None:
        self._save(lambda: State(self.place, self.tree.contents, self.tree.begun, renames))

    def _current_state(self) -> State:
        contents, begun = self.tree.contents, dict(self.tree.begun)
        for path, (size, _) in islice(contents.files.items(), self._lengths["files"], None):
            if path not in self.tree.links:
                begun[in_root(path)] = size
        earlier = {
            name: dict(islice(getattr(contents, name).items(), length))
            for name, length in self._lengths.items()
        }
        return State(self.place, Contents(**earlier), begun)

    def _save(self, state: Callable[[], State]) -> None:
        with self._saves.timing():
            self.tree.flush()
            flushed_s = time.monotonic()
            self._attempt.save(state(), self._guard)
        now_s = time.monotonic()
        self._due_s = now_s + max(SAVE_EVERY_S, WORK_PER_RECORD * (now_s - flushed_s))
        self._preemption.saved(self._attempt.state.bytes)

    def _spent(self) -> tuple[int, int]:
        return self._budget.members, self._budget.written_bytes

    def _content_lengths(self) -> dict[str, int]:
        return {name: len(entries) for name, entries in vars(self.tree.contents).items()}
