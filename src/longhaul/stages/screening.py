"""Finds a dataset's unreadable files, when `allow_missing` permits some.

A part's length must be known before it is written, so this is a separate pass. Its results are
saved after each block of files.
"""

from longhaul.errors import LonghaulError, format_problems
from longhaul.job import Job
from longhaul.preemption import Paused, Preemption
from longhaul.prepare.members import MemberSamples, Row
from longhaul.progress import Progress
from longhaul.schema import checksum
from longhaul.store.parts import PartPool

BLOCK_ROWS = 256


class _OffsetPreemption(Preemption):
    """Adds the number of screened blocks to the progress that the following work reports."""

    def __init__(self, preemption: Preemption, blocks: int, *, has_begun: bool) -> None:
        self._preemption, self._blocks, self._has_begun = preemption, blocks, has_begun

    def begin(self, done: int, unit: str) -> None:
        if self._has_begun:
            self.saved(done)
        else:
            self._preemption.begin(self._blocks + done, unit)

    def should_stop(self, needed_s: float = 0.0) -> bool:
        return self._preemption.should_stop(needed_s)

    def saved(self, done: int) -> None:
        self._preemption.saved(self._blocks + done)


def screen(job: Job, samples: MemberSamples, allowed: int) -> tuple[dict[int, str], Preemption]:
    """Returns the error of each unreadable row by index, and the `Preemption` for later work."""
    pool, rows = PartPool(job.cache.parts), samples.rows
    recipe = ["unreadable", job.description.stage_version, job.settings["fields"]]
    keys = {
        start: checksum([recipe, [row.content for row in rows[start : start + BLOCK_ROWS]]])
        for start in range(0, len(rows), BLOCK_ROWS)
    }
    found = {start: fact["rows"] for start, key in keys.items() if (fact := pool.fact(key))}
    unread = [start for start in keys if start not in found]
    if unread:
        job.preemption.begin(len(found), "parts")
    with Progress(f"check {job.description.name}", len(keys), "blocks", len(found)) as bar:
        for start in unread:
            if job.preemption.should_stop():
                raise Paused
            block = rows[start : start + BLOCK_ROWS]
            found[start] = [n for n, row in enumerate(block) if _read_error(samples, row)]
            pool.remember(keys[start], {"rows": found[start]})
            job.preemption.saved(len(found))
            bar.advance()
    suspects = sorted(start + n for start, numbers in found.items() for n in numbers)
    errors = {n: message for n in suspects if (message := _read_error(samples, rows[n]))}
    if len(errors) > allowed or len(errors) == len(rows):
        raise LonghaulError(
            f"datasets.{job.options['dataset']}: {len(errors):,} of {len(rows):,} files are "
            f"missing or unreadable, and allow_missing is {allowed}. Fix them, or raise it."
            + format_problems(list(errors.values()))
        )
    return errors, _OffsetPreemption(job.preemption, len(keys), has_begun=bool(unread))


def _read_error(samples: MemberSamples, row: Row) -> str | None:
    try:
        samples.read(row)
    except LonghaulError as error:
        return str(error)
    return None
