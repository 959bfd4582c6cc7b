"""When to save an unpacking, and what of it a later attempt can go on from."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from longhaul.fetch.unpacking.attempt import Attempt
from longhaul.fetch.unpacking.budget import Budget
from longhaul.fetch.unpacking.state import Contents, State
from longhaul.fetch.unpacking.tree import Tree, in_root
from longhaul.pacing import Durations, Pace, Paused

SAVE_EVERY_S = 2.0
# The record lists every file, so that of a huge archive is written less often.
WORK_PER_RECORD = 20
RESTARTS_APART_BYTES = 2**20


class Checkpoints:
    """Follows the reading, and saves on any `tick`: inside a member too."""

    def __init__(
        self, attempt: Attempt, budget: Budget, pace: Pace, guard: Callable[[], None]
    ) -> None:
        self._attempt, self._budget, self._pace, self._guard = attempt, budget, pace, guard
        self.place = attempt.state.place
        budget.spend(*self.place.spent)
        self.tree = Tree(attempt.folder, attempt.state, budget, self.tick)
        self._lengths = self._measure()
        self._restarts: deque[tuple[int, int]] = deque()
        self._saves, self._due_s = Durations(), time.monotonic() + SAVE_EVERY_S

    def can_restart_at(self, source_offset: int, offset: int) -> None:
        """A decoder that starts at `source_offset` would give the bytes from `offset` on."""
        _, last = self._restarts[-1] if self._restarts else self.place.restart
        if offset >= last + RESTARTS_APART_BYTES:
            self._restarts.append((source_offset, offset))

    def reached(self, offset: int) -> None:
        """All before `offset` is written, or is in the finished members."""
        restart = self.place.restart
        while self._restarts and self._restarts[0][1] <= offset:
            restart = self._restarts.popleft()
        self.place = replace(self.place, offset=offset, restart=restart)

    def spooled(self) -> None:
        self.place = replace(self.place, is_spooled=True, spent=self._spent())

    def passed_member(self) -> None:
        """A member of the outermost archive is finished."""
        self.place = replace(self.place, members=self.place.members + 1, spent=self._spent())
        self._lengths = self._measure()
        self.tick()

    def tick(self) -> None:
        if self._pace.must_stop(self._saves.slowest_s):
            self._save(self._at_place)
            raise Paused
        if time.monotonic() >= self._due_s:
            self._save(self._at_place)

    def finish(self, renames: list[tuple[str, str]]) -> None:
        self._save(lambda: State(self.place, self.tree.contents, self.tree.begun, renames))

    def _at_place(self) -> State:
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
        self._pace.kept(self._attempt.state.bytes)

    def _spent(self) -> tuple[int, int]:
        return self._budget.members, self._budget.written_bytes

    def _measure(self) -> dict[str, int]:
        return {name: len(entries) for name, entries in vars(self.tree.contents).items()}
