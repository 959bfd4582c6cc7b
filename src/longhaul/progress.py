"""Shows progress as a bar on a terminal, and as plain lines in a log."""

import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_EVERY_S, NOTE_EVERY_S = 15.0, 2.0
NOTE, NOTE_VERSION = "progress.json", 1

_status_path: Path | None = None


def set_progress_folder(work: Path) -> None:
    """Have this process write its progress to a file in `work`, for `longhaul status`."""
    global _status_path
    _status_path = work / NOTE


class Progress:
    """Counts completed work. Use it as a context manager. Thread-safe."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        """`unit` is a plural noun, or "B" for bytes. `done` is where a resumed job starts."""
        self._total, self._unit, self._done = total, unit, done
        self._done_at_start = done
        self._began_s = self._last_line_s = self._last_status_s = time.monotonic()
        self._lock = threading.Lock()
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            unit=unit if unit == "B" else f" {unit}",
            unit_scale=unit == "B",
            disable=not sys.stderr.isatty(),
            dynamic_ncols=True,
            leave=False,
        )

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount
            self._bar.update(amount)
            if time.monotonic() - self._last_status_s >= NOTE_EVERY_S:
                self._write_status()
            if time.monotonic() - self._last_line_s >= LINE_EVERY_S:
                self._last_line_s = time.monotonic()
                of_total = f" of {self._total:,}" if self._total else ""
                log.info(
                    "%s%s %s",
                    f"{self._done:,}",
                    of_total,
                    "bytes" if self._unit == "B" else self._unit,
                )

    def _write_status(self) -> None:
        self._last_status_s = time.monotonic()
        if _status_path is None:
            return
        made, seconds = self._done - self._done_at_start, self._last_status_s - self._began_s
        note = {
            "format": "longhaul-progress",
            "format_version": NOTE_VERSION,
            "at": time.time(),
            "done": self._done,
            "total": self._total,
            "unit": "bytes" if self._unit == "B" else self._unit,
            "left_s": (self._total - self._done) * seconds / made if self._total and made else None,
        }
        # No fsync, and errors are ignored: nothing but `longhaul status` depends on this file.
        with suppress(OSError):
            temporary = _status_path.with_name(f".{NOTE}.{os.getpid()}")
            temporary.write_text(json.dumps(note, default=float), encoding="utf-8")
            temporary.replace(_status_path)

    def __enter__(self) -> Self:
        self._write_status()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
