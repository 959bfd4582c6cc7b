"""Remembers what an unpinned download first returned, so that a repeat can be checked against it.

Later tasks were built from those bytes. The record is kept in the project, because a purge of the
store may delete the receipt.
"""

from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.job import Job
from longhaul.store.description import download_note
from longhaul.store.versions import stamp, unstamp

VERSION = 1


class FirstDownload:
    def __init__(self, job: Job, kind: str, name: str) -> None:
        """`kind` is the record's format name, and `name` the key that holds its value."""
        self.path = download_note(Path(job.description.state), job.description.key)
        self._kind, self._name = kind, name

    def read(self) -> Any:
        """Return the recorded value, or None if this is the first download."""
        noted = durable.read_json(self.path)
        return unstamp(noted, self._kind, VERSION, self.path).get(self._name) if noted else None

    def write(self, value: Any) -> None:
        durable.write_json(self.path, stamp(self._kind, VERSION) | {self._name: value})
