"""The jobs of one `snakemake` command: their descriptions, and the errors that they report.

Each command has a folder of its own, `.snakemake/longhaul/runs/<id>/`, so that two commands in one
project never overwrite each other's descriptions.
"""

import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from longhaul.store.description import ERROR_SUFFIX, Description, write_description

# The end of the message of a job that was stopped, for example by Ctrl-C, and has not failed.
STOPPED = "The same command carries on."
# A failed or killed command leaves its folder behind, since a queued job may still need it.
ABANDONED_AFTER_S = 30 * 24 * 3600.0


def new_id() -> str:
    return uuid.uuid4().hex[:8]


class Invocation:
    """Jobs are known by their outputs. Those are the same in every command."""

    def __init__(self, state: Path, id: str = "", module: str = "", *, dry_run: bool) -> None:
        self.state, self.is_dry_run = state, dry_run
        self.folder = state / "runs" / ((id or new_id()) + (module and f"-{module}"))
        self.receipts = str(state / "receipts" / module)
        self.jobs: dict[str, Description] = {}  # those that are up to date need not be here
        self.pending: set[str] = set()  # those that have to run
        self.by_name: dict[str, Description] = {}  # by their files' names
        self._file_names: dict[str, str] = {}

    def add(self, description: Description, file_name: str, *, pending: bool = True) -> str:
        """Record a job, and return its output."""
        output = description.output
        self.jobs[output], self._file_names[output] = description, file_name
        self.by_name[file_name] = description
        if pending:
            self.schedule(output)
        return output

    def schedule(self, output: str) -> None:
        self.pending.add(output)
        if not self.is_dry_run:
            write_description(self.description_path(output), self.jobs[output])

    def description_path(self, output: str) -> Path:
        return self.folder / self.jobs[output].stage / f"{self._file_names[output]}.json"

    def error_of(self, output: str) -> str | None:
        path = self.description_path(output).with_suffix(ERROR_SUFFIX)
        return path.read_text("utf-8") if path.exists() else None

    def errors(self) -> list[str]:
        """The messages of the jobs that failed or were stopped, each once."""
        texts = (path.read_text("utf-8") for path in self.folder.glob(f"*/*{ERROR_SUFFIX}"))
        return sorted({text.partition("\n")[0]: text for text in texts}.values())

    def clean_up(self) -> None:
        """Delete this command's folder, and those that nothing has written to for 30 days."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for folder in self.folder.parent.glob("*"):
            with suppress(OSError):
                paths = (path for path in (folder, *folder.rglob("*")) if path.exists())
                if all(time.time() - p.stat().st_mtime > ABANDONED_AFTER_S for p in paths):
                    shutil.rmtree(folder)
