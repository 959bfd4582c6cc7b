"""Going through samples batch by batch, so that a stop or a kill keeps what has been done."""

import bisect
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.pacing import Durations, Pace, Paused
from longhaul.progress import Progress
from longhaul.store.arrays import load_arrays, save_arrays

log = logging.getLogger(__name__)

VERSION = 1
SAVE_EVERY_S = 10.0
# Totals may be as large as a whole picture, and are then saved less often.
WORK_PER_SAVE = 20
# Reading or writing a part takes about four times its size in memory.
PART_BYTES = 16 * 2**20

Arrays = Mapping[str, NDArray[Any]]
# Gives the arrays of that name, which it makes only if no earlier attempt has.
Remembered = Callable[[str, Callable[[], Arrays]], Arrays]


def remembered_in(folder: Path, guard: Callable[[], None]) -> Remembered:
    """`folder` must be tied to all that decides the arrays, but their names."""

    def remembered(name: str, make: Callable[[], Arrays]) -> Arrays:
        path = folder / f"{name}.npz"
        arrays: Arrays | None = load_arrays(path, "sweep", VERSION)
        if arrays is None:
            save_arrays(path, "sweep", VERSION, arrays := make(), guard)
        return arrays

    return remembered


class Sweeps:
    """The sweeps of one job, each under a name of its own. Any of them may raise `Paused`.

    Batches start at the multiples of `batch_size` in every attempt, so a stop changes no bit.
    `folder` must be tied to all that decides the results, and to the batch sizes.
    """

    def __init__(self, folder: Path, label: str, pace: Pace, guard: Callable[[], None]) -> None:
        self._folder, self._label, self._pace, self._guard = folder, label, pace, guard
        for sweep in folder.glob("*"):
            durable.remove_unfinished(sweep)
        # A kill may leave totals beside the shorter ones that they replace, which start alike.
        spans = {(sweep, span.start): span for sweep in folder.glob("*") for span in _spans(sweep)}
        self._kept = sum(map(len, spans.values()))
        pace.begin(self._kept, "samples")
        self.remembered = remembered_in(folder / "remembered", guard)

    def stop_if_told(self) -> None:
        """For long work within a step, or outside any sweep."""
        if self._pace.must_stop():
            raise Paused

    def compute(
        self, name: str, count: int, batch_size: int, make: Callable[[slice], Arrays]
    ) -> "Computed":
        """Store `make(rows)` for each batch: new arrays, with those rows on their first axis."""
        folder = self._folder / name
        held: list[Arrays] = []

        def step(rows: slice) -> bool:
            held.append(make(rows))
            return len(held) * sum(values.nbytes for values in held[0].values()) >= PART_BYTES

        def save(span: range) -> None:
            save_arrays(_path(folder, span), "sweep", VERSION, _joined(held), self._guard)
            held.clear()

        def fill() -> list[range]:
            gaps = _gaps(_spans(folder), count)
            self._go(name, count, gaps, batch_size, step, save)
            return _spans(folder)

        return Computed(folder, fill, self._pace)

    def accumulate(
        self,
        name: str,
        count: int,
        batch_size: int,
        totals: Arrays,
        add: Callable[[slice], None],
        unit: str = "samples",
    ) -> None:
        """Have `add(rows)` add each batch to `totals` in place. They are saved and restored."""
        folder, done = self._folder / name, 0
        for span in reversed(_spans(folder)):
            if not done and (stored := _load(_path(folder, span))):
                done = span.stop
                for key, values in totals.items():
                    values[...] = stored[key]
            else:
                _path(folder, span).unlink(missing_ok=True)

        def save(span: range) -> None:
            save_arrays(_path(folder, range(span.stop)), "sweep", VERSION, totals, self._guard)
            _path(folder, range(span.start)).unlink(missing_ok=True)

        self._go(name, count, _gaps([range(done)], count), batch_size, add, save, unit)

    def write_files(
        self, name: str, count: int, batch_size: int, write_missing: Callable[[slice], None]
    ) -> None:
        """For work that is saved as files of its own, so that the sweep keeps only its place."""
        self.accumulate(name, count, batch_size, {"nothing": np.zeros(())}, write_missing)
        write_missing(slice(0, count))  # any that were purged between attempts

    def _go(
        self,
        name: str,
        count: int,
        gaps: list[range],
        batch_size: int,
        step: Callable[[slice], bool | None],
        save: Callable[[range], None],
        unit: str = "samples",
    ) -> None:
        """Step through the gaps. `step` says if it is full, and `save` gets the unsaved rows."""
        steps, saves = Durations(), Durations()
        done = count - sum(map(len, gaps))
        if done:
            log.info("Resuming %s after %s of %s %s.", name, f"{done:,}", f"{count:,}", unit)

        def keep(span: range) -> None:
            if span:
                with saves.timing():
                    save(span)
                self._kept += len(span)
                self._pace.kept(self._kept)

        with Progress(f"{self._label}: {name}", count, unit, done) as bar:
            for gap in gaps:
                saved, saved_at_s = gap.start, time.monotonic()
                for start in gap[::batch_size]:
                    if self._pace.must_stop(steps.slowest_s + saves.slowest_s):
                        keep(range(saved, start))
                        raise Paused
                    stop = min(start + batch_size, gap.stop)
                    with steps.timing():
                        is_full = step(slice(start, stop))
                    bar.advance(stop - start)
                    every_s = max(SAVE_EVERY_S, WORK_PER_SAVE * saves.slowest_s)
                    if is_full or stop == gap.stop or time.monotonic() - saved_at_s >= every_s:
                        keep(range(saved, stop))
                        saved, saved_at_s = stop, time.monotonic()


class Computed:
    """The stored arrays of a sweep. One part is in memory at a time; a damaged one is remade."""

    def __init__(self, folder: Path, fill: Callable[[], list[range]], pace: Pace) -> None:
        self._folder, self._fill, self._pace = folder, fill, pace
        self._spans = fill()
        self._open: tuple[range, Arrays] = (range(0), {})

    def __len__(self) -> int:
        return self._spans[-1].stop if self._spans else 0

    def read(self, rows: slice) -> Arrays:
        """The arrays for `slice(start, stop)`, which is not empty. Reading in order is fastest."""
        pieces: list[Arrays] = []
        at = rows.start
        while at < rows.stop:
            span, arrays = self._part_with(at)
            within = slice(at - span.start, rows.stop - span.start)
            pieces.append({name: values[within] for name, values in arrays.items()})
            at = span.stop
        return _joined(pieces)

    def pieces(self) -> Iterator[tuple[slice, Arrays]]:
        """All rows in order, for copying. Where one piece ends depends on when the saves were."""
        at = 0
        while at < len(self):
            if self._pace.must_stop():
                raise Paused
            span, arrays = self._part_with(at)
            yield slice(span.start, span.stop), arrays
            at = span.stop

    def _part_with(self, row: int) -> tuple[range, Arrays]:
        while row not in self._open[0]:
            span = self._spans[bisect.bisect(self._spans, row, key=lambda span: span.start) - 1]
            if row not in span:
                raise IndexError(f"row {row} was not computed")
            if arrays := _load(_path(self._folder, span)):
                self._open = (span, arrays)
            else:
                self._spans = self._fill()
        return self._open


def _path(folder: Path, span: range) -> Path:
    return folder / f"{span.start}-{span.stop}.npz"


def _spans(folder: Path) -> list[range]:
    names = (path.stem.split("-") for path in folder.glob("[0-9]*-[0-9]*.npz"))
    return [range(*ends) for ends in sorted((int(start), int(stop)) for start, stop in names)]


def _gaps(spans: list[range], count: int) -> list[range]:
    starts, stops = [0, *(s.stop for s in spans)], [*(s.start for s in spans), count]
    return [gap for gap in map(range, starts, stops) if gap]


def _load(path: Path) -> Arrays | None:
    arrays = load_arrays(path, "sweep", VERSION)
    if arrays is None:
        log.warning("%s is damaged or gone, so that work is done again.", path)
        path.unlink(missing_ok=True)
    return arrays


def _joined(pieces: list[Arrays]) -> Arrays:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
