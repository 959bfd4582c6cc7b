"""Loops over batches that save their progress, so that a preempted or killed job resumes."""

import bisect
import logging
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.preemption import Durations, Paused, Preemption
from longhaul.progress import Progress
from longhaul.store.arrays import load_arrays, save_arrays

log = logging.getLogger(__name__)

VERSION = 1
SAVE_EVERY_S = 10.0
# Work at least this many times as long as a save takes, since totals may be whole images.
WORK_PER_SAVE = 20
# Reading or writing a part takes about four times its size in memory.
PART_BYTES = 16 * 2**20
# A ragged array is stored concatenated, with each sample's number of rows under this prefix.
SIZES = "sizes."

Arrays = Mapping[str, NDArray[Any]]
Make = Callable[[slice], Arrays]
# A cache on disk: returns the arrays of that name, and computes them only if they are not saved.
Remembered = Callable[[str, Callable[[], Arrays]], Arrays]


def _in_turn(make: Make, batches: Iterable[slice]) -> Generator[Arrays, None, None]:
    yield from map(make, batches)


def remembered_in(folder: Path, guard: Callable[[], None]) -> Remembered:
    """The path `folder` must change whenever the arrays of a name would."""

    def remembered(name: str, make: Callable[[], Arrays]) -> Arrays:
        path = folder / f"{name}.npz"
        arrays: Arrays | None = load_arrays(path, "sweep", VERSION)
        if arrays is None:
            save_arrays(path, "sweep", VERSION, arrays := make(), guard)
        return arrays

    return remembered


class ResumableBatches:
    """One job's loops over batches, each with its own name. Any of them may raise `Paused`.

    Batches start at the multiples of `batch_size` in every attempt, so resuming is bit-exact.
    The path `folder` must change whenever the results or the batch sizes would.
    """

    def __init__(
        self, folder: Path, label: str, preemption: Preemption, guard: Callable[[], None]
    ) -> None:
        self._folder, self._label, self._preemption, self._guard = folder, label, preemption, guard
        for loop in folder.glob("*"):
            durable.remove_unfinished(loop)
        # A kill may leave both old and new totals. They have the same start, so count one.
        spans = {(loop, span.start): span for loop in folder.glob("*") for span in _spans(loop)}
        self._kept = sum(map(len, spans.values()))
        preemption.begin(self._kept, "samples")
        self.remembered = remembered_in(folder / "remembered", guard)

    def stop_if_told(self) -> None:
        """Raise `Paused` if the job has to stop. Call it during long work on one batch."""
        if self._preemption.should_stop():
            raise Paused

    def compute(
        self,
        name: str,
        count: int,
        batch_size: int,
        make: Make,
        mapped: Callable[[Make, Iterable[slice]], Generator[Arrays, None, None]] = _in_turn,
    ) -> "Computed":
        """Store `make(rows)` for each batch: new arrays, with those rows on their first axis."""
        folder = self._folder / name
        held: list[Arrays] = []

        def step(made: Iterator[Arrays]) -> bool:
            held.append(next(made))
            return len(held) * sum(values.nbytes for values in held[0].values()) >= PART_BYTES

        def save(span: range) -> None:
            save_arrays(_path(folder, span), "sweep", VERSION, _joined(held), self._guard)
            held.clear()

        def fill() -> list[range]:
            gaps = _gaps(_spans(folder), count)
            batches = (slice(n, min(n + batch_size, g.stop)) for g in gaps for n in g[::batch_size])
            with closing(mapped(make, batches)) as made:
                self._run(name, count, gaps, batch_size, lambda _: step(made), save)
            return _spans(folder)

        return Computed(folder, fill, self._preemption)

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

        self._run(name, count, _gaps([range(done)], count), batch_size, add, save, unit)

    def write_files(
        self, name: str, count: int, batch_size: int, write_missing: Callable[[slice], None]
    ) -> None:
        """For work that writes its own files, so that only the loop's position is saved."""
        self.accumulate(name, count, batch_size, {"nothing": np.zeros(())}, write_missing)
        write_missing(slice(0, count))  # any that were purged between attempts

    def _run(
        self,
        name: str,
        count: int,
        gaps: list[range],
        batch_size: int,
        step: Callable[[slice], bool | None],
        save: Callable[[range], None],
        unit: str = "samples",
    ) -> None:
        """Process the rows in `gaps`. `step` returns True to ask for a save of the unsaved rows."""
        steps, saves = Durations(), Durations()
        done = count - sum(map(len, gaps))
        if done:
            log.info("Resuming %s after %s of %s %s.", name, f"{done:,}", f"{count:,}", unit)

        def keep(span: range) -> None:
            if span:
                with saves.timing():
                    save(span)
                self._kept += len(span)
                self._preemption.saved(self._kept)

        with Progress(f"{self._label}: {name}", count, unit, done) as bar:
            for gap in gaps:
                saved, saved_at_s = gap.start, time.monotonic()
                for start in gap[::batch_size]:
                    if self._preemption.should_stop(steps.slowest_s + saves.slowest_s):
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
    """The saved arrays of a loop. One or two parts are in memory; a damaged one is remade."""

    def __init__(
        self, folder: Path, fill: Callable[[], list[range]], preemption: Preemption
    ) -> None:
        self._folder, self._fill, self._preemption = folder, fill, preemption
        self._spans = fill()
        self._open: tuple[range, Arrays] = (range(0), {})
        self._ahead: tuple[range, Future[Arrays | None]] | None = None

    def __len__(self) -> int:
        return self._spans[-1].stop if self._spans else 0

    def read(self, rows: slice) -> Arrays:
        """The arrays for `slice(start, stop)`, which is not empty. Reading in order is fastest."""
        pieces: list[Arrays] = []
        at = rows.start
        while at < rows.stop:
            span, arrays = self._part_with(at)
            within = slice(at - span.start, rows.stop - span.start)
            pieces.append({name: _rows_of(arrays, name, within) for name in arrays})
            at = span.stop
        return _joined(pieces)

    def pieces(self) -> Iterator[tuple[slice, Arrays]]:
        """All rows in order, for copying. The pieces' sizes depend on when saves happened."""
        at = 0
        while at < len(self):
            if self._preemption.should_stop():
                raise Paused
            span, arrays = self._part_with(at)
            yield slice(span.start, span.stop), arrays
            at = span.stop

    def whole(self, names: Collection[str]) -> Arrays:
        """All rows of those arrays that exist among `names`. The others are not read."""
        pieces = [_load(_path(self._folder, span), names) for span in self._spans]
        if None in pieces:
            self._spans = self._fill()
            return self.whole(names)
        return _joined([piece for piece in pieces if piece is not None])

    def _part_with(self, row: int) -> tuple[range, Arrays]:
        while row not in self._open[0]:
            number = bisect.bisect(self._spans, row, key=lambda span: span.start)
            if row not in (span := self._spans[number - 1]):
                raise IndexError(f"row {row} was not computed")
            ahead, self._ahead = self._ahead, None
            arrays = ahead[1].result() if ahead and ahead[0] == span else None
            if not (arrays := arrays or _load(_path(self._folder, span))):
                self._spans = self._fill()
                continue
            is_in_order, self._open = span.start in (0, self._open[0].stop), (span, arrays)
            if is_in_order and number < len(self._spans):
                self._read_ahead(self._spans[number])
        return self._open

    def _read_ahead(self, span: range) -> None:
        reader = ThreadPoolExecutor(1)
        self._ahead = span, reader.submit(load_arrays, _path(self._folder, span), "sweep", VERSION)
        reader.shutdown(wait=False)


def _rows_of(arrays: Arrays, name: str, samples: slice) -> NDArray[Any]:
    if (sizes := arrays.get(SIZES + name)) is None:
        return arrays[name][samples]
    start = sizes[: samples.start].sum()
    return arrays[name][start : start + sizes[samples].sum()]


def _path(folder: Path, span: range) -> Path:
    return folder / f"{span.start}-{span.stop}.npz"


def _spans(folder: Path) -> list[range]:
    names = (path.stem.split("-") for path in folder.glob("[0-9]*-[0-9]*.npz"))
    return [range(*ends) for ends in sorted((int(start), int(stop)) for start, stop in names)]


def _gaps(spans: list[range], count: int) -> list[range]:
    starts, stops = [0, *(s.stop for s in spans)], [*(s.start for s in spans), count]
    return [gap for gap in map(range, starts, stops) if gap]


def _load(path: Path, only: Collection[str] | None = None) -> Arrays | None:
    arrays = load_arrays(path, "sweep", VERSION, only)
    if arrays is None:
        log.warning("%s is damaged or gone, so that work is done again.", path)
        path.unlink(missing_ok=True)
    return arrays


def _joined(pieces: list[Arrays]) -> Arrays:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
