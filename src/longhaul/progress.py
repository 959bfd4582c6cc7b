"""Progress as a bar on a terminal, and as plain lines in a log."""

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

_note_path: Path | None = None


def note_progress_in(work: Path) -> None:
    """Have this process keep a note there of how far it is, for `longhaul status`."""
    global _note_path
    _note_path = work / NOTE


class Progress:
    """Counts work done. Use it as a context manager; any thread may advance it."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        """`unit` is a plural noun, or "B" for bytes. `done` is where a resumed job starts."""
        self._total, self._unit, self._done = total, unit, done
        self._done_at_start = done
        self._began_s = self._last_line_s = self._last_note_s = time.monotonic()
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
            if time.monotonic() - self._last_note_s >= NOTE_EVERY_S:
                self._note()
            if time.monotonic() - self._last_line_s >= LINE_EVERY_S:
                self._last_line_s = time.monotonic()
                of_total = f" of {self._total:,}" if self._total else ""
                log.info(
                    "%s%s %s",
                    f"{self._done:,}",
                    of_total,
                    "bytes" if self._unit == "B" else self._unit,
                )

    def _note(self) -> None:
        self._last_note_s = time.monotonic()
        if _note_path is None:
            return
        made, seconds = self._done - self._done_at_start, self._last_note_s - self._began_s
        note = {
            "format": "longhaul-progress",
            "format_version": NOTE_VERSION,
            "at": time.time(),
            "done": self._done,
            "total": self._total,
            "unit": "bytes" if self._unit == "B" else self._unit,
            "left_s": (self._total - self._done) * seconds / made if self._total and made else None,
        }
        # It is not flushed, and its loss stops nothing: no work depends on it.
        with suppress(OSError):
            aside = _note_path.with_name(f".{NOTE}.{os.getpid()}")
            aside.write_text(json.dumps(note, default=float), encoding="utf-8")
            aside.replace(_note_path)

    def __enter__(self) -> Self:
        self._note()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
