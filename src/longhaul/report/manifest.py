"""The report's manifest: which files it wrote, from what, and task records that survive a purge."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from longhaul import __version__, durable
from longhaul.report.outline import Outline
from longhaul.schema import checksum
from longhaul.store import libraries, ownership
from longhaul.store.folders import Store
from longhaul.store.redaction import redacted_record
from longhaul.store.versions import stamp, unstamp

FILE = ".report.json"
VERSION = 1
PAGE, TIMINGS, EVENTS = "report.html", "timings.csv", "mlperf.logs"
EARLIER_SUFFIX = ".earlier"
GENERATOR = b'<meta name="generator" content="longhaul '
# Only these names are ever removed, since a results folder may have come from someone else.
REPORT_FILES = re.compile(
    rf"({PAGE}|{TIMINGS}|{re.escape(EVENTS)}/[^/\0]+\.log)(\{EARLIER_SUFFIX})?"
)


def report_digest(outline: Outline, store: Store) -> str:
    """Returns a checksum that changes whenever the report must be rebuilt.

    Purging earlier tasks does not change it.
    """
    runs = []
    for key in outline.result_keys:
        task = outline.tasks[key]
        receipt = store.folder(task.stage, task.name, key).receipt()
        runs.append(receipt and receipt.run["finished"])
    return checksum([__version__, libraries.installed(), asdict(outline), runs])


class ReportManifest:
    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder / FILE
        stored = durable.read_json(self.path)
        known = unstamp(stored, "report", VERSION, self.path) if stored else {}
        self._report_digest: str | None = known.get("edition")
        self._sizes: dict[str, int] = known.get("files", {})
        self._digests: dict[str, str] = known.get("digests", {})
        records: dict[str, dict[str, Any]] = known.get("records", {})
        self.records = {
            key: redacted_record(each) for key, each in records.items()
        }  # by task's key

    def holds(self, report_digest: str) -> bool:
        return report_digest == self._report_digest and all(
            durable.has_size(self._folder / name, size) for name, size in self._sizes.items()
        )

    def publish(
        self, report_digest: str, files: Mapping[str, str], guard: Callable[[], None]
    ) -> None:
        """Writes the report's files, and removes the previous report's other files."""
        contents = {name: text.encode(errors="replace") for name, text in files.items()}
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        if not self._sizes and self._has_longhaul_page():
            # The manifest is lost, so keep the existing files as if the user had edited them.
            self._sizes, self._digests = dict.fromkeys(digests, 0), dict.fromkeys(digests, "")
        ownership.require_free(
            {self._folder / n: digests[n] for n in digests if n not in self._sizes}
        )
        self.remove(guard)
        self._sizes = {name: len(content) for name, content in contents.items()}
        self._digests = digests
        self._write(None, guard)
        for name, content in contents.items():
            with durable.replacing(self._folder / name, guard) as aside:
                aside.write_bytes(content)
        self._write(report_digest, guard)

    def remove(self, guard: Callable[[], None]) -> list[Path]:
        """Deletes the report's files and returns them. Edited ones are renamed instead."""
        self._write(None, guard)
        for folder in (self._folder, self._folder / EVENTS):
            durable.remove_unfinished(folder)
        deleted = []
        for name in filter(REPORT_FILES.fullmatch, self._sizes):
            if self._is_as_written(name):
                deleted.append(self._folder / name)
                deleted[-1].unlink()
            ownership.keep_edited(self._folder / name)
        return deleted

    def withdraw_unless(self, report_digest: str | None, guard: Callable[[], None]) -> None:
        """Renames an outdated report to *.earlier, so it is neither lost nor mistaken for
        current."""
        if report_digest is not None and report_digest == self._report_digest:
            return
        names = [
            n for n in self._sizes if REPORT_FILES.fullmatch(n) and not n.endswith(EARLIER_SUFFIX)
        ]
        for name in filter(self._is_as_written, names):
            path, earlier = self._folder / name, name + EARLIER_SUFFIX
            if not os.path.lexists(self._folder / earlier):
                self._sizes[earlier] = self._sizes[name]
                self._digests[earlier] = durable.file_digest(path)
                self._write(None, guard)
                durable.rename(path, self._folder / earlier)

    def _has_longhaul_page(self) -> bool:
        with suppress(OSError), (self._folder / PAGE).open("rb") as stream:
            return GENERATOR in stream.read(2000)
        return False

    def _is_as_written(self, name: str) -> bool:
        """Returns whether a file is unedited. A 0.1.0 manifest records only sizes."""
        if name in self._digests:
            return ownership.is_copy(self._folder / name, self._digests[name])
        return durable.has_size(self._folder / name, self._sizes[name])

    def _write(self, report_digest: str | None, guard: Callable[[], None]) -> None:
        self._report_digest = report_digest
        known = {"edition": report_digest, "files": self._sizes, "digests": self._digests}
        durable.write_json(
            self.path, stamp("report", VERSION) | known | {"records": self.records}, guard
        )
