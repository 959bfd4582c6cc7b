"""How long each task took over all its allocations, and how much work it did in that time."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from longhaul.report.findings import Findings
from longhaul.report.lineage import Entry

# The metrics that count the samples a task processed.
COUNTS = ("samples", "frames", "volumes", "images")
# Where a spreadsheet would see a formula start. In many locales, a semicolon starts a new cell.
FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*+[-=+@－＝＋＠]|\t)""")


@dataclass(frozen=True)
class Attempt:
    row: dict[str, Any]  # as the receipt has it
    start_s: float  # Unix time
    end_s: float  # for a killed attempt, its last heartbeat

    @property
    def seconds(self) -> float:
        return max(self.end_s - self.start_s, 0)

    @property
    def done(self) -> int:
        return int(self.row["done_after"] - self.row["done_before"])


@dataclass(frozen=True)
class Timing:
    entry: Entry
    attempts: list[Attempt]
    amount: float | None
    unit: str | None

    @property
    def seconds(self) -> float:
        """The time spent running, without the waits between allocations."""
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def elapsed_s(self) -> float:
        return self.attempts[-1].end_s - self.attempts[0].start_s

    @property
    def per_second(self) -> float | None:
        return self.amount / self.seconds if self.amount and self.seconds else None


@dataclass(frozen=True)
class StageTotal:
    stage: str  # a user-defined stage includes its name, as in `run count`
    tasks: int
    seconds: float
    rates: dict[str, float]  # by unit, over the tasks that use that unit


def attempts_of(entry: Entry) -> list[Attempt]:
    return [
        Attempt(
            row, _unix(row["started"]), _unix(row["ended"] or row.get("seen") or row["started"])
        )
        for row in entry.run.get("allocations", ())
    ]


def timing_of(entry: Entry, findings: Findings | None) -> Timing | None:
    """Returns None if no record of the task's run is left."""
    attempts = attempts_of(entry)
    return Timing(entry, attempts, *_work(entry, attempts, findings)) if attempts else None


def allocation_starts(findings: Findings) -> list[tuple[float, int]]:
    """Returns the fractional epoch at which each allocation resumed, and its number from 1.

    Allocations that started from scratch, or saved nothing, are left out.
    """
    attempts, epochs = attempts_of(findings.entry), len(findings.history.get("epoch", ()))
    if not attempts or attempts[-1].row["unit"] != "steps" or not attempts[-1].row["done_after"]:
        return []
    steps_an_epoch = attempts[-1].row["done_after"] / epochs
    return [
        (attempt.row["done_before"] / steps_an_epoch, number)
        for number, attempt in enumerate(attempts, 1)
        if attempt.row["done_before"] and attempt.done
    ]


def step_rate(findings: Findings) -> float | None:
    """Returns samples per second in training steps, excluding start-up, validation and saving."""
    samples, seconds = (sum(findings.history.get(name, ())) for name in ("samples", "seconds"))
    return samples / seconds if samples > 0 and seconds > 0 else None


def totals_by_stage(timings: Sequence[Timing]) -> list[StageTotal]:
    totals = []
    for stage in dict.fromkeys(timing.entry.kind for timing in timings):
        of_stage = [timing for timing in timings if timing.entry.kind == stage]
        rated = [timing for timing in of_stage if timing.per_second]
        rates = {
            str(unit): sum(t.amount or 0 for t in rated if t.unit == unit)
            / sum(t.seconds for t in rated if t.unit == unit)
            for unit in dict.fromkeys(timing.unit for timing in rated)
        }
        totals.append(StageTotal(stage, len(of_stage), sum(t.seconds for t in of_stage), rates))
    return totals


def as_csv(
    entries: Iterable[Entry], timings: Mapping[Entry, Timing], users: Mapping[Entry, list[str]]
) -> str:
    """Returns a CSV with a row for each task. `users` lists the experiments that depend on it."""
    names = ["stage", "name", "key", "experiments", "started", "finished", "allocations"]
    names += ["seconds", "elapsed_s", "startup_s", "amount", "unit", "per_second", "output_bytes"]
    run_columns = ["host", "device", "ranks", "threads"]
    writer = csv.DictWriter(stream := io.StringIO(), names + run_columns, lineterminator="\n")
    writer.writeheader()
    for entry in entries:
        row: dict[str, Any] = {"stage": entry.stage, "name": entry.name, "key": entry.key}
        row |= {"experiments": " ".join(users[entry]), "finished": entry.run.get("finished")}
        row |= {"output_bytes": entry.record and entry.record.size}
        row |= {name: entry.run.get(name) for name in run_columns}
        if timing := timings.get(entry):
            startups = [s for each in timing.attempts if (s := each.row["startup_s"]) is not None]
            row |= {
                "started": timing.attempts[0].row["started"],
                "allocations": len(timing.attempts),
                "seconds": round(timing.seconds, 3),
                "elapsed_s": round(timing.elapsed_s, 3),
                "startup_s": round(sum(startups), 1) if startups else None,
                "amount": timing.amount,
                "unit": timing.unit,
                "per_second": timing.per_second and float(f"{timing.per_second:.6g}"),
            }
        writer.writerow({name: spreadsheet_text(value) for name, value in row.items()})
    return stream.getvalue()


def spreadsheet_text(value: Any) -> Any:
    return FORMULA.sub("'", " ".join(value.splitlines())) if isinstance(value, str) else value


def _work(
    entry: Entry, attempts: list[Attempt], findings: Findings | None
) -> tuple[float | None, str | None]:
    """Returns the amount and unit of work that this task did itself, excluding what it reused."""
    last, done = attempts[-1].row, sum(attempt.done for attempt in attempts)
    history, metrics = (findings.history, findings.metrics) if findings else ({}, {})
    if entry.stage == "train" and done and math.isfinite(seen := sum(history.get("samples", ()))):
        return (round(seen * done / last["done_after"]), "samples") if seen else (done, "steps")
    if entry.stage in ("infer", "run"):
        # Their allocations count checkpoints, or count a sample once per pass.
        counts = [metrics[name] for name in COUNTS if type(metrics.get(name)) is int]
        return (counts[0], "samples") if counts and 0 <= counts[0] < 2**63 else (None, None)
    if entry.planned.work:
        amount, unit = entry.planned.work
        return amount, unit
    if entry.stage == "prepare" and done == entry.facts.get("parts"):
        return entry.facts["samples"], "samples"
    is_file = entry.stage == "download" and not entry.inputs
    if entry.record and (is_file or entry.stage == "simulate" or last["unit"] == "bytes"):
        return entry.record.size, "bytes"
    return (done, last["unit"]) if done else (None, None)


def _unix(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()
