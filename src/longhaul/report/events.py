"""An experiment's course as an event log, in the line format of MLPerf's `mllog`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from longhaul.report.findings import Findings
from longhaul.report.lineage import Entry
from longhaul.report.timings import attempts_of

PREFIX = ":::MLLOG "
START, END, POINT = "INTERVAL_START", "INTERVAL_END", "POINT_IN_TIME"
# The log's name for a setting of the training.
SETTINGS = {
    "seed": "seed",
    "global_batch_size": "batch_size",
    "opt_base_learning_rate": "lr",
    "opt_weight_decay": "weight_decay",
}


@dataclass(frozen=True)
class Event:
    at_s: float
    kind: str
    key: str
    value: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)


def event_log(name: str, results: Sequence[Findings], entries: Sequence[Entry]) -> str:
    """Only recorded times are given: a task whose record is gone has no events."""
    events = [event for entry in entries for event in _of_a_task(entry, at_start=True)]
    trainings = [each for each in results if each.entry.stage == "train"]
    if trainings:
        events += _of_a_training(name, trainings[0])
    elif attempts := [a for each in results for a in attempts_of(each.entry)]:
        start_s, end_s = min(a.start_s for a in attempts), max(a.end_s for a in attempts)
        events += [Event(start_s, POINT, "submission_benchmark", name), *_run(start_s, end_s)]
    for findings in results:
        for attempt in attempts_of(findings.entry)[-1:]:
            events += [
                Event(attempt.end_s, POINT, "result", value, _named(findings.entry) | {"metric": k})
                for k, value in findings.metrics.items()
                if type(value) is int or (type(value) is float and math.isfinite(value))
            ]
    events += [event for entry in entries for event in _of_a_task(entry, at_start=False)]
    return "".join(map(_line, sorted(events, key=lambda event: round(event.at_s * 1000))))


def _of_a_task(entry: Entry, *, at_start: bool) -> Iterator[Event]:
    """Its start, or all the rest: so that within one millisecond, intervals still nest."""
    attempts, task = attempts_of(entry), _named(entry)
    for number, attempt in enumerate(attempts, 1):
        place = task | {"allocation": number, "job": attempt.row["job"]}
        if at_start and number == 1:
            yield Event(attempt.start_s, START, "stage_start", None, task)
        if at_start == (number == 1):
            where = place | {"node": attempt.row["node"]}
            yield Event(attempt.start_s, START, "allocation_start", None, where)
        if not at_start:
            ending = place | {"status": attempt.row["why"]}
            yield Event(attempt.end_s, END, "allocation_stop", None, ending)
    if attempts and not at_start:
        yield Event(attempts[-1].end_s, END, "stage_stop", None, task)


def _of_a_training(name: str, findings: Findings) -> Iterator[Event]:
    entry = findings.entry
    attempts, times = attempts_of(entry), entry.run.get("epoch_times", [])
    if not attempts:
        return
    # A training that carried another on has that one's epochs, which are older than itself.
    start_s = times[0]["training"] if times else attempts[0].start_s
    first_s = min(start_s, attempts[0].start_s)
    splits = entry.inputs["samples"].facts.get("splits", {}) if "samples" in entry.inputs else {}
    values: dict[str, Any] = {"submission_benchmark": name}
    values |= {key: entry.settings["train"].get(setting) for key, setting in SETTINGS.items()}
    values |= {"train_samples": splits.get("train"), "eval_samples": splits.get("val")}
    values |= {"number_of_ranks": entry.run.get("ranks")}
    yield from (Event(first_s, POINT, k, value) for k, value in values.items() if value is not None)
    if first_s < start_s:
        yield from (Event(first_s, START, "init_start"), Event(start_s, END, "init_stop"))
    begun, ended = _run(start_s, attempts[-1].end_s)
    yield begun
    losses = findings.history.get("val_loss", [])
    for number, (epoch, loss) in enumerate(zip(times, losses, strict=False), 1):
        which = {"epoch_num": number}
        yield Event(epoch["training"], START, "epoch_start", None, which)
        if "validation" in epoch:
            yield Event(epoch["validation"], START, "eval_start", None, which)
            yield Event(epoch["end"], END, "eval_stop", None, which)
            yield Event(epoch["end"], POINT, "eval_error", loss, which)
        yield Event(epoch["end"], END, "epoch_stop", None, which)
    yield ended


def _run(start_s: float, end_s: float) -> tuple[Event, Event]:
    ended = Event(end_s, END, "run_stop", None, {"status": "success"})
    return Event(start_s, START, "run_start"), ended


def _named(entry: Entry) -> dict[str, Any]:
    return {"stage": entry.stage, "name": entry.name, "task": entry.key}


def _line(event: Event) -> str:
    fields = {
        "namespace": "",
        "time_ms": round(event.at_s * 1000),
        "event_type": event.kind,
        "key": event.key,
        "value": event.value,
        "metadata": event.metadata,
    }
    # MLPerf's parser reads from a line's last prefix on, so users' text must not hold one.
    return PREFIX + json.dumps(fields).replace(":::", "\\u003a::") + "\n"
