"""Later tasks were made from a download's first bytes, so a second must bring the same.

What those were is noted in the project, since a purge of the store may take the receipt.
"""

from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.stages.job import Job
from longhaul.store.description import download_note
from longhaul.store.versions import stamp, unstamp

VERSION = 1


class FirstDownload:
    def __init__(self, job: Job, kind: str, name: str) -> None:
        """`name` is what the note holds."""
        self.path = download_note(Path(job.description.state), job.description.key)
        self._kind, self._name = kind, name

    def read(self) -> Any:
        """None if this is the first."""
        noted = durable.read_json(self.path)
        return unstamp(noted, self._kind, VERSION, self.path).get(self._name) if noted else None

    def write(self, value: Any) -> None:
        durable.write_json(self.path, stamp(self._kind, VERSION) | {self._name: value})
