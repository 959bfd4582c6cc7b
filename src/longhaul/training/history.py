"""Reports each epoch while a training runs: in the log, history.csv and TensorBoard events."""

import csv
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from longhaul import durable
from longhaul.store.ownership import TENSORBOARD
from longhaul.training.settings import VAL_LOSS, TrainSettings
from longhaul.training.train_state import TrainState

log = logging.getLogger(__name__)

HISTORY = "history.csv"
EVENTS = "events.out.tfevents.longhaul"


class HistoryWriter:
    """Both files are rebuilt from the checkpoint in each attempt, and then grow by an epoch.

    So an epoch that a kill makes the run repeat appears once, and a torn line does not last.
    """

    def __init__(self, folder: Path, settings: TrainSettings, guard: Callable[[], None]) -> None:
        self._csv, self._settings, self._guard = folder / HISTORY, settings, guard
        self._events = folder / TENSORBOARD / EVENTS
        self._columns: list[str] = []

    def start(self, state: TrainState) -> None:
        self._guard()
        self._events.parent.mkdir(exist_ok=True)
        # In place, since a running TensorBoard keeps the file open. Each epoch gets the same
        # offset as before, so it reads on from where it was.
        self._events.write_bytes(b"")
        header = Event(file_version="brain.Event:2")
        self._append_events([header, *map(_event, state.history, state.epoch_times)])
        if state.history:
            self.write_csv(state)
        else:
            self._csv.unlink(missing_ok=True)
        log.info("Each epoch adds a row to %s, and TensorBoard events beside it.", self._csv)

    def add_epoch(self, state: TrainState) -> None:
        self._guard()
        row = state.history[-1]
        self._log(state)
        self._append_events([_event(row, state.epoch_times[-1])])
        if row.keys() - self._columns:
            self.write_csv(state)
            return
        with self._csv.open("a", newline="", encoding="utf-8") as stream:
            csv.DictWriter(stream, self._columns, lineterminator="\n").writerow(row)

    def write_csv(self, state: TrainState) -> None:
        """Writes the whole file, and flushes it to disk."""
        self._columns = list(dict.fromkeys(name for row in state.history for name in row))
        with (
            durable.replacing(self._csv, self._guard) as aside,
            aside.open("w", newline="", encoding="utf-8") as stream,
        ):
            writer = csv.DictWriter(stream, self._columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(state.history)

    def _log(self, state: TrainState) -> None:
        settings, row = self._settings, state.history[-1]
        scores = ", ".join(
            f"{name.replace('_', ' ', 1)} {'none' if value is None else f'{value:.5f}'}"
            for name, value in row.items()
            if name.startswith(("train_", "val_"))
        )
        speed = row["samples"] / max(row["seconds"], 1e-4)
        progress = f"epoch {state.epoch} of {settings.epochs}"
        log.info("%s: %s, learning rate %.3g, %.0f samples/s", progress, scores, row["lr"], speed)
        if state.epoch < state.last_epoch(settings):
            return
        goal = f"{settings.monitor or VAL_LOSS} of {settings.target}"
        if state.target_epoch(settings):
            log.info("Reached the target, a %s, after %.1f s.", goal, state.elapsed_s)
        elif settings.target is not None:
            log.warning("Training ends without having reached its target, a %s.", goal)
        if state.epoch < settings.epochs and not state.target_epoch(settings):
            log.info("Stopping early: no epoch has improved on epoch %d.", state.best_epoch)

    def _append_events(self, events: Sequence[Any]) -> None:
        with self._events.open("ab") as stream:
            for event in events:
                RecordWriter(stream).write(event.SerializeToString())


def _event(row: dict[str, Any], times: dict[str, float]) -> Any:
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in row.items()
        if name != "epoch" and value is not None
    ]
    return Event(wall_time=times["end"], step=row["epoch"], summary=Summary(value=values))
