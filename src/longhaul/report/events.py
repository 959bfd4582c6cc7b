"""Writes an experiment's timeline as an event log, in the line format of MLPerf's `mllog`."""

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
# MLPerf's key → the training setting that it reports.
SETTINGS = {
    "seed": "seed",
    "global_batch_size": "batch_size",
    "opt_base_learning_rate": "lr",
    "opt_weight_decay": "weight_decay",
    "opt_learning_rate_warmup_steps": "warmup_steps",
    "opt_learning_rate_warmup_epochs": "warmup_epochs",
    "eval_target": "target",
}


@dataclass(frozen=True)
class Event:
    at_s: float
    kind: str
    key: str
    value: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)


def event_log(name: str, results: Sequence[Findings], entries: Sequence[Entry]) -> str:
    """Returns the log.

    It uses only recorded times, so a task whose record is gone has no events.
    """
    events = [event for entry in entries for event in _task_events(entry, at_start=True)]
    trainings = [each for each in results if each.entry.stage == "train"]
    if trainings:
        events += _training_events(name, trainings[0])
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
    events += [event for entry in entries for event in _task_events(entry, at_start=False)]
    return "".join(map(_line, sorted(events, key=lambda event: round(event.at_s * 1000))))


def _task_events(entry: Entry, *, at_start: bool) -> Iterator[Event]:
    """Yields a task's start events, or all its others, so that intervals nest within a
    millisecond."""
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


def _training_events(name: str, findings: Findings) -> Iterator[Event]:
    entry = findings.entry
    attempts, times = attempts_of(entry), entry.run.get("epoch_times", [])
    if not attempts:
        return
    # A training that resumed from another inherits its epochs, which predate its own start.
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
    train, reached = entry.settings["train"], entry.facts.get("epochs_to_target")
    # As in MLPerf, a run ends with the validation that meets its target, or else is aborted.
    end_s = times[reached - 1]["end"] if reached and times else attempts[-1].end_s
    is_missed = train.get("target") is not None and not reached
    begun, ended = _run(start_s, end_s, "aborted" if is_missed else "success")
    yield begun
    losses = findings.history.get("val_loss", [])
    scores = findings.history.get(train.get("monitor", "").lower(), [])
    for number, (epoch, loss) in enumerate(zip(times, losses, strict=False), 1):
        which = {"epoch_num": number}
        yield Event(epoch["training"], START, "epoch_start", None, which)
        if "validation" in epoch:
            yield Event(epoch["validation"], START, "eval_start", None, which)
            yield Event(epoch["end"], END, "eval_stop", None, which)
            yield Event(epoch["end"], POINT, "eval_error", loss, which)
        if number <= len(scores) and math.isfinite(score := scores[number - 1]):
            yield Event(epoch["end"], POINT, "eval_accuracy", score, which)
        yield Event(epoch["end"], END, "epoch_stop", None, which)
    if (seconds := entry.run.get("time_to_target_s")) is not None:
        yield Event(end_s, POINT, "time_to_target_s", seconds, {"epoch_num": reached})
    yield ended


def _run(start_s: float, end_s: float, status: str = "success") -> tuple[Event, Event]:
    ended = Event(end_s, END, "run_stop", None, {"status": status})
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
    # MLPerf's parser starts at a line's last prefix, so users' text must not contain one.
    return PREFIX + json.dumps(fields).replace(":::", "\\u003a::") + "\n"
