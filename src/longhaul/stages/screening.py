"""Finding the members that cannot be read, where the user allows some to be missing.

A part's length must be known before it is written, so this is a pass of its own. Its findings are
kept, a block of members at a time.
"""

from longhaul.errors import LonghaulError, listed_faults
from longhaul.pacing import Pace, Paused
from longhaul.prepare.members import MemberSamples, Row
from longhaul.progress import Progress
from longhaul.schema import checksum
from longhaul.stages.job import Job
from longhaul.store.parts import PartPool

BLOCK_ROWS = 256


class _Afterwards(Pace):
    """The pace of the work that follows, whose units come on top of the blocks."""

    def __init__(self, pace: Pace, blocks: int, *, has_begun: bool) -> None:
        self._pace, self._blocks, self._has_begun = pace, blocks, has_begun

    def begin(self, done: int, unit: str) -> None:
        if self._has_begun:
            self.kept(done)
        else:
            self._pace.begin(self._blocks + done, unit)

    def must_stop(self, needed_s: float = 0.0) -> bool:
        return self._pace.must_stop(needed_s)

    def kept(self, done: int) -> None:
        self._pace.kept(self._blocks + done)


def screen(job: Job, samples: MemberSamples, allowed: int) -> tuple[dict[int, str], Pace]:
    """The fault of each unreadable row, by its number; and the pace to carry on with."""
    pool, rows = PartPool(job.store.parts), samples.rows
    recipe = ["unreadable", job.description.stage_version, job.settings["fields"]]
    keys = {
        start: checksum([recipe, [row.content for row in rows[start : start + BLOCK_ROWS]]])
        for start in range(0, len(rows), BLOCK_ROWS)
    }
    found = {start: fact["rows"] for start, key in keys.items() if (fact := pool.fact(key))}
    unread = [start for start in keys if start not in found]
    if unread:
        job.pace.begin(len(found), "parts")
    with Progress(f"check {job.description.name}", len(keys), "blocks", len(found)) as bar:
        for start in unread:
            if job.pace.must_stop():
                raise Paused
            block = rows[start : start + BLOCK_ROWS]
            found[start] = [n for n, row in enumerate(block) if _fault(samples, row)]
            pool.remember(keys[start], {"rows": found[start]})
            job.pace.kept(len(found))
            bar.advance()
    suspects = sorted(start + n for start, numbers in found.items() for n in numbers)
    faults = {n: fault for n in suspects if (fault := _fault(samples, rows[n]))}
    if len(faults) > allowed or len(faults) == len(rows):
        raise LonghaulError(
            f"datasets.{job.options['dataset']}: {len(faults):,} of {len(rows):,} files are "
            f"missing or unreadable, and allow_missing is {allowed}. Mend them, or raise it."
            + listed_faults(list(faults.values()))
        )
    return faults, _Afterwards(job.pace, len(keys), has_begun=bool(unread))


def _fault(samples: MemberSamples, row: Row) -> str | None:
    try:
        samples.read(row)
    except LonghaulError as error:
        return str(error)
    return None
