"""Reports a scan's progress, on its page and in the log."""

import logging
import time
from collections import deque
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.models.live import Fit, Preview
from longhaul.watch.files import NotWrittenError
from longhaul.watch.page import Page, Pictures
from longhaul.watch.scan import GrowingScan

log = logging.getLogger(__name__)

RATE_OVER_S, LINE_EVERY_S = 5.0, 15.0
# A problem that passes sooner is a file in the middle of being written.
REPORTED_AFTER_S = 1.0
MAX_MISFITS = 300


class Status:
    def __init__(self, page: Page, scan: str) -> None:
        self._page, self._pictures = page, Pictures()
        self._counts: deque[tuple[float, int]] = deque()
        self._problem, self._problem_since_s, self._logged = "", 0.0, ""
        self._line_at_s = time.monotonic()
        self._values: dict[str, Any] = {
            "scan": scan,
            "state": "waiting",
            "message": "Waiting for the first frame.",
            **dict.fromkeys(("frames", "written", "positions", "rate"), 0),
            **dict.fromkeys(("total", "size_px", "misfit", "limit", "image_id")),
            "misfits": [],
            "warnings": [],
        }
        self._show()

    def progress(self, scan: GrowingScan, done: int, *, is_resuming: bool = False) -> None:
        now_s, counts = time.monotonic(), self._counts
        if is_resuming or not done:
            counts.clear()
        counts.append((now_s, done))
        while len(counts) > 2 and counts[1][0] < now_s - RATE_OVER_S:
            counts.popleft()
        rate = (done - counts[0][1]) / ((now_s - counts[0][0]) or 1)
        message = self._lasting(scan.problem, now_s) or (
            "Stitching the frames as they come." if done else "Waiting for the first frame."
        )
        counted = {"written": scan.frames.count, "positions": len(scan.positions.values)}
        state = "running" if done else "waiting"
        self._show(
            state=state, message=message, frames=done, rate=rate, total=scan.total, **counted
        )
        if done and now_s - self._line_at_s >= LINE_EVERY_S:
            self._line_at_s, misfit = now_s, self._values["misfit"]
            fit = "" if misfit is None else f", with a misfit of {misfit:.2f}"
            log.info("%s frames, %s a second%s.", f"{done:,}", f"{rate:,.0f}", fit)

    def preview(self, preview: Preview | None) -> None:
        self._pictures, size = (
            Pictures(preview.images if preview else {}),
            preview and preview.shape,
        )
        self._show(image_id=str(time.time_ns()), size_px=size)

    def fit(self, fit: Fit) -> None:
        before = self._values
        if fit.misfit > fit.limit >= (before["misfit"] or 0):
            log.warning("The image does not fit the latest frames: its misfit is %.2f.", fit.misfit)
        warnings = [f"This scan: {text}." for text in fit.warnings]
        if len(warnings) > len(before["warnings"]):
            log.warning("%s", " ".join(warnings))
        misfits = [*before["misfits"], round(fit.misfit, 3)][-MAX_MISFITS:]
        self._show(misfit=fit.misfit, limit=fit.limit, misfits=misfits, warnings=warnings)

    def say(self, state: str, message: str, **values: Any) -> None:
        if state != "failed":
            log.info("%s", message)
        self._show(state=state, message=message, rate=0, **values)

    def _lasting(self, problem: LonghaulError | None, now_s: float) -> str | None:
        if str(problem) != self._problem:
            self._problem, self._problem_since_s = str(problem), now_s
        if problem is None or now_s - self._problem_since_s < REPORTED_AFTER_S:
            return None
        message = f"Waiting: {problem}"
        if message != self._logged:
            log.log(
                logging.INFO if isinstance(problem, NotWrittenError) else logging.WARNING, message
            )
            self._logged = message
        return message

    def _show(self, **values: Any) -> None:
        self._values = self._values | values
        self._page.shown = self._values, self._pictures
