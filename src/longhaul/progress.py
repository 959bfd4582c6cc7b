"""Progress as a bar on a terminal, and as plain lines in a log."""

import logging
import sys
import threading
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_EVERY_S = 15.0


class Progress:
    """Counts work done. Use it as a context manager; any thread may advance it."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        """`unit` is a plural noun, or "B" for bytes. `done` is where a resumed job starts."""
        self._total, self._unit, self._done = total, unit, done
        self._last_line_s = time.monotonic()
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
            if time.monotonic() - self._last_line_s >= LINE_EVERY_S:
                self._last_line_s = time.monotonic()
                of_total = f" of {self._total:,}" if self._total else ""
                log.info(
                    "%s%s %s",
                    f"{self._done:,}",
                    of_total,
                    "bytes" if self._unit == "B" else self._unit,
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
