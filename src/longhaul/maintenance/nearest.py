"""Finds the finished task that differs least from one that has to run, for `longhaul why`."""

import heapq
from dataclasses import dataclass

from longhaul.plan.reasons import Change, changes
from longhaul.plan.task import Task
from longhaul.schema import flattened
from longhaul.store.folders import Store
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import redacted
from longhaul.store.results import Results

# How many candidates get a full comparison, among tasks of the same name and among all. The rest
# are only ranked by their traits.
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
        """Returns the nearest task.

        Ties go to the same name, then the published one, then the latest.
        """
        if (task.name, task.key) not in self._matches:
            self._matches[task.name, task.key] = self._find(task)
        return self._matches[task.name, task.key]

    def _find(self, task: Task) -> Match | None:
        # A published copy, and its receipt, survive a purge of the store.
        published = (
            Results(task.publish_to[0]).receipts_in(task.publish_to[1]) if task.publish_to else []
        )
        published = [receipt for receipt in published if receipt.stage == task.stage]
        matches = [
            Match(receipt, changes(task, receipt, self._store))
            for receipt in (*published, *self._shortlist(task))
        ]

        def nearness(match: Match) -> tuple[int, bool, bool, str]:
            distance = sum(1 if each.is_root_known else UNKNOWN_WEIGHT for each in match.changes)
            receipt = match.receipt
            return (
                -distance,
                receipt.name == task.name,
                receipt in published,
                receipt.run["finished"],
            )

        return max(matches, key=nearness, default=None)

    def _shortlist(self, task: Task) -> list[Receipt]:
        # A task that was made from an input's nearest task is likely to be near too.
        inputs = {role: source.identity for role, source in task.inputs.items()}
        for role, source in task.inputs.items():
            if isinstance(source, Task) and not self._store.find(source.key, [source.stage]):
                match = self.to(source)
                inputs[role] = match.receipt.identity if match else source.identity
        traits, finished = _traits(task.recorded, inputs), self._of_stage(task.stage)
        same_name = [each for each in finished if each[0].name == task.name]
        return [
            receipt
            for group in (same_name, finished)
            for receipt, _ in heapq.nsmallest(SHORTLIST, group, lambda each: len(traits ^ each[1]))
        ]

    def _of_stage(self, stage: str) -> list[tuple[Receipt, Traits]]:
        """Returns a stage's finished tasks, latest first."""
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
