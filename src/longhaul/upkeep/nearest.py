"""The finished task that differs least from one that has to run."""

import heapq
from dataclasses import dataclass

from longhaul.plan.reasons import Change, changes
from longhaul.plan.task import Task
from longhaul.schema import flattened
from longhaul.store.folders import Store
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import redacted
from longhaul.store.results import Results

# So many are compared in full, of a task's own name and of others. The rest only at a glance.
SHORTLIST = 5
# An input whose earlier receipt is gone counts as this many differences.
UNKNOWN_WEIGHT = 3

Traits = frozenset[str]


@dataclass(frozen=True)
class Match:
    receipt: Receipt
    changes: list[Change]


class Nearest:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._finished: dict[str, list[tuple[Receipt, Traits]]] = {}
        self._matches: dict[tuple[str, str], Match | None] = {}

    def to(self, task: Task) -> Match | None:
        """Of equally near ones: its namesake, the one that results/ shows, and the latest."""
        if (task.name, task.key) not in self._matches:
            self._matches[task.name, task.key] = self._find(task)
        return self._matches[task.name, task.key]

    def _find(self, task: Task) -> Match | None:
        # A copy in results/ outlasts a purge, and so does its receipt.
        shown = Results(task.shown_in[0]).receipts_in(task.shown_in[1]) if task.shown_in else []
        shown = [receipt for receipt in shown if receipt.stage == task.stage]
        matches = [
            Match(receipt, changes(task, receipt, self._store))
            for receipt in (*shown, *self._shortlist(task))
        ]

        def nearness(match: Match) -> tuple[int, bool, bool, str]:
            distance = sum(1 if each.is_root_known else UNKNOWN_WEIGHT for each in match.changes)
            receipt = match.receipt
            return -distance, receipt.name == task.name, receipt in shown, receipt.run["finished"]

        return max(matches, key=nearness, default=None)

    def _shortlist(self, task: Task) -> list[Receipt]:
        # What was made from the task nearest to an input is likely to be near as well.
        inputs = {role: source.identity for role, source in task.inputs.items()}
        for role, source in task.inputs.items():
            if isinstance(source, Task) and not self._store.find(source.key, [source.stage]):
                match = self.to(source)
                inputs[role] = match.receipt.identity if match else source.identity
        own, finished = _traits(task.recorded, inputs), self._of_stage(task.stage)
        namesakes = [each for each in finished if each[0].name == task.name]
        return [
            receipt
            for group in (namesakes, finished)
            for receipt, _ in heapq.nsmallest(SHORTLIST, group, lambda each: len(own ^ each[1]))
        ]

    def _of_stage(self, stage: str) -> list[tuple[Receipt, Traits]]:
        """The latest first."""
        if stage not in self._finished:
            receipts = [r for folder in self._store.folders(stage) if (r := folder.receipt())]
            self._finished[stage] = [
                (
                    r,
                    _traits(
                        redacted(r.settings), {role: s["identity"] for role, s in r.inputs.items()}
                    ),
                )
                for r in sorted(receipts, key=lambda r: r.run["finished"], reverse=True)
            ]
        return self._finished[stage]


def _traits(settings: dict[str, object], inputs: dict[str, str]) -> Traits:
    return frozenset(f"{name}={value}" for name, value in (flattened(settings) | inputs).items())
