"""Tracks files that a command mentions by absolute path, and that are in no key.

Only running the command shows whether it reads or writes such a file. So the receipt records the
files that it left unchanged, and the task becomes stale when one of them changes.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any

from longhaul import durable
from longhaul.config.placeholders import PARAMS, PLACEHOLDER
from longhaul.job import Job
from longhaul.store.redaction import looks_secret
from longhaul.store.staleness import FILES_READ, file_record, first_changed
from longhaul.store.system_files import is_system_file
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "named-files", 1
ABSOLUTE_PATH = re.compile(r"""(?<![\w}./:~-])~?/[^\s"'`;&|<>(),]+""")
QUOTED_PATH = re.compile(r"""["'](/[^"'\n]+)["']""")
ELF_MAGIC = b"\x7fELF"
# Per glob. Larger sets belong in a dataset's `files`, whose digests are cached.
MAX_MATCHES = 1000


class NamedFiles:
    def __init__(self, job: Job, commands: Iterable[str]) -> None:
        self._record = job.folder.work / f"{KIND}.json"
        stored = durable.read_json(self._record)
        before = unstamp(stored, KIND, VERSION, self._record)["files"] if stored else {}
        # If a file changed between attempts, the saved work was based on different data.
        self.has_changed = first_changed(before) is not None
        untracked = [os.path.expanduser(each) for each in job.options.get("untracked", ())]
        self._files: dict[str, dict[str, Any]] = {}
        for path in sorted({path for text in _texts(job, commands) for path in _paths_in(text)}):
            with suppress(OSError, ValueError):
                is_stage_output = path.resolve().is_relative_to(job.store.root.resolve() / "run")
                if not (is_stage_output or any(map(path.is_relative_to, untracked))) and _is_data(
                    path
                ):
                    self._files[str(path)] = file_record(path)
        self._recorded = before

    def poll(self) -> None:
        """Stops tracking the files that the command has written."""
        self._files = {n: was for n, was in self._files.items() if _is_untouched(Path(n), was)}
        if self._files != self._recorded:
            durable.write_json(self._record, stamp(KIND, VERSION) | {"files": self._files})
            self._recorded = self._files

    @property
    def receipt_entries(self) -> dict[str, Any]:
        self.poll()
        return {FILES_READ: self._files} if self._files else {}


def _texts(job: Job, commands: Iterable[str]) -> Iterator[str]:
    """Yields the commands with values substituted, and each value alone. Secrets are skipped."""
    left_out = {*job.options.get("secrets", ()), *job.options.get("untracked", ())}

    def tracked(values: Mapping[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in values.items() if n not in left_out and not looks_secret(n)}

    params = {
        f"{PARAMS}.{name}": [value] if isinstance(value, str) else value
        for name, value in tracked(job.settings.get(PARAMS, {})).items()
    }
    variables = tracked(os.environ)

    def filled(text: str) -> str:
        text = Template(text).safe_substitute(variables)
        return PLACEHOLDER.sub(lambda found: " ".join(params.get(found["name"], [found[0]])), text)

    for name, text in tracked(job.settings.get("env", {})).items():
        variables[name] = filled(text)
        yield variables[name]
    yield from (item for items in params.values() for item in items)
    for command in commands:
        yield from (filled(command), filled(re.sub("[\"']", "", command)))


def _paths_in(text: str) -> Iterator[Path]:
    for name in map(
        os.path.expanduser, {text, *ABSOLUTE_PATH.findall(text), *QUOTED_PATH.findall(text)}
    ):
        if os.path.isabs(name):
            yield from map(Path, [name, *islice(glob.iglob(name), MAX_MATCHES)])


def _is_data(path: Path) -> bool:
    """Excludes system files and executables: as for a program on PATH, an upgrade reruns
    nothing."""
    if not path.is_file() or is_system_file(path):
        return False
    with path.open("rb") as stream:
        return stream.read(len(ELF_MAGIC)) != ELF_MAGIC


def _is_untouched(path: Path, was: Mapping[str, Any]) -> bool:
    with suppress(OSError):
        status = path.stat()
        return (status.st_size, status.st_mtime_ns) == (was["size"], was["mtime_ns"])
    return False
