"""Follows a scan to its end, and keeps its image, its fit and a checkpoint up to date."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from longhaul.models.live import Fit, LiveImage
from longhaul.watch.output import Checkpoint, Output
from longhaul.watch.scan import GrowingScan
from longhaul.watch.status import Status

log = logging.getLogger(__name__)

POLL_EVERY_S, FIT_EVERY_S, SAVE_EVERY_S = 0.12, 1.0, 5.0
# The fit and the checkpoint wait this many times as long as they last took.
FIT_REST, SAVE_REST = 2, 20
# The page is updated at least this often, even with a backlog of frames.
WORK_S = 0.15
READ_BYTES = 2**22
PREVIEW_PX = 512
# How long the files get to show the frames that a checkpoint has.
RESUME_WITHIN_S = 3.0
# With a longer backlog at the scan's end, the final image comes sooner without the running one.
MAX_BACKLOG = 8192

Result = TypeVar("Result")


class _Periodic(Generic[Result]):
    """Work that is repeated in another thread, for as long as frames are added."""

    def __init__(self, pool: ThreadPoolExecutor, every_s: float, rest: float) -> None:
        self._pool, self._every_s, self._rest = pool, every_s, rest
        self._running: Future[Result] | None = None
        self._began_s = self._due_s = time.monotonic()
        self._count = 0

    def is_due(self, count: int) -> bool:
        return not self._running and count != self._count and time.monotonic() >= self._due_s

    def start(self, work: Callable[[], Result], count: int) -> None:
        self._running, self._began_s, self._count = self._pool.submit(work), time.monotonic(), count

    def result(self) -> Result | None:
        """Returns each result once, when it is ready."""
        if not (self._running and self._running.done()):
            return None
        running, self._running, now_s = self._running, None, time.monotonic()
        self._due_s = now_s + max(self._every_s, self._rest * (now_s - self._began_s))
        return running.result()


def follow(
    scan: GrowingScan, new_image: Callable[[], LiveImage], output: Output, status: Status
) -> int:
    """Returns the number of frames that the scan had, when it ended or was given up on."""
    if (image := _start(scan, new_image, output, status)) is None:
        return 0
    done = image.count
    with ThreadPoolExecutor(2) as pool:
        fits = _Periodic[Fit](pool, FIT_EVERY_S, FIT_REST)
        saves = _Periodic[None](pool, SAVE_EVERY_S, SAVE_REST)
        while True:
            began_s, before = time.monotonic(), done
            scan.poll()
            if scan.count - done > MAX_BACKLOG and scan.has_ended(scan.count):
                return scan.count
            if (done := _add_frames(scan, image)) != before:
                status.preview(image.preview(PREVIEW_PX))
            status.progress(scan, done)
            if fit := fits.result():
                status.fit(fit)
            saves.result()
            if scan.has_ended(done):
                break
            if fits.is_due(done) and (measure := image.fit_later()):
                fits.start(measure, done)
            if saves.is_due(done):
                saves.start(_save(scan, image, output), done)
            if done == scan.count or scan.problem:
                time.sleep(max(began_s + POLL_EVERY_S - time.monotonic(), 0))
    _save(scan, image, output)()
    return done


def _start(
    scan: GrowingScan, new_image: Callable[[], LiveImage], output: Output, status: Status
) -> LiveImage | None:
    """Waits for the first frame and position, and resumes from the checkpoint if it is theirs."""
    saved, until_s = output.load(), None
    while True:
        scan.poll()
        if scan.count:
            until_s = until_s or time.monotonic() + RESUME_WITHIN_S
            found = saved and scan.count >= saved.count and scan.fingerprint(saved.count)
            if not saved or found or time.monotonic() > until_s:
                break
        elif scan.has_ended(0):
            return None
        status.progress(scan, 0)
        time.sleep(POLL_EVERY_S)
    image = new_image()
    output.withdraw_result()
    if saved and found == saved.fingerprint:
        image.restore(saved.state)
        log.info("Resuming after %s frames.", f"{image.count:,}")
    status.preview(image.preview(PREVIEW_PX))
    status.progress(scan, image.count, is_resuming=True)
    return image


def _add_frames(scan: GrowingScan, image: LiveImage) -> int:
    frame, until_s = scan.first.array, time.monotonic() + WORK_S
    size = max(READ_BYTES // (frame.shape[-2] * frame.shape[-1] * frame.dtype.itemsize), 1)
    while image.count < scan.count and time.monotonic() < until_s:
        if not (batch := scan.read(image.count, min(image.count + size, scan.count))):
            break
        image.add(*batch)
    return image.count


def _save(scan: GrowingScan, image: LiveImage, output: Output) -> Callable[[], None]:
    """Takes a checkpoint, and returns the function that writes it."""
    count, state = image.state()
    if not (fingerprint := count and scan.fingerprint(count)):
        return lambda: None
    return lambda: output.save(Checkpoint(count, fingerprint, state))
