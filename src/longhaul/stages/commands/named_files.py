"""Files that a command names by their whole paths, and that are in no key.

Only running it tells one that it reads from one that it writes. So its receipt records those that
it has left as they were, and the task is outdated once one of them changes.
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
from longhaul.stages.job import Job
from longhaul.store.outdating import FILES_READ, file_record, first_changed
from longhaul.store.redaction import looks_secret
from longhaul.store.system_files import is_system_file
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "named-files", 1
WHOLE_PATH = re.compile(r"""(?<![\w}./:~-])~?/[^\s"'`;&|<>(),]+""")
QUOTED_PATH = re.compile(r"""["'](/[^"'\n]+)["']""")
PROGRAM_START = b"\x7fELF"
# Of one glob. More belong among a dataset's files, whose digests are remembered.
MOST_MATCHES = 1000


class NamedFiles:
    def __init__(self, job: Job, commands: Iterable[str]) -> None:
        self._note = job.folder.work / f"{KIND}.json"
        stored = durable.read_json(self._note)
        before = unstamp(stored, KIND, VERSION, self._note)["files"] if stored else {}
        # Between two attempts, so that the work so far has read other bytes than the rest would.
        self.has_changed = first_changed(before) is not None
        untracked = [os.path.expanduser(each) for each in job.options.get("untracked", ())]
        self._files: dict[str, dict[str, Any]] = {}
        for path in sorted({path for text in _texts(job, commands) for path in _paths_in(text)}):
            with suppress(OSError, ValueError):
                is_ours = path.resolve().is_relative_to(job.store.root.resolve() / "run")
                if not (is_ours or any(map(path.is_relative_to, untracked))) and _is_data(path):
                    self._files[str(path)] = file_record(path)
        self._noted = before

    def look(self) -> None:
        """Forget those that the command has written."""
        self._files = {n: was for n, was in self._files.items() if _is_untouched(Path(n), was)}
        if self._files != self._noted:
            durable.write_json(self._note, stamp(KIND, VERSION) | {"files": self._files})
            self._noted = self._files

    @property
    def for_the_receipt(self) -> dict[str, Any]:
        self.look()
        return {FILES_READ: self._files} if self._files else {}


def _texts(job: Job, commands: Iterable[str]) -> Iterator[str]:
    """The commands with their values in place, and each value alone. A secret's is left out."""
    left_out = {*job.options.get("secrets", ()), *job.options.get("untracked", ())}

    def counted(values: Mapping[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in values.items() if n not in left_out and not looks_secret(n)}

    params = {
        f"{PARAMS}.{name}": [value] if isinstance(value, str) else value
        for name, value in counted(job.settings.get(PARAMS, {})).items()
    }
    variables = counted(os.environ)

    def filled(text: str) -> str:
        text = Template(text).safe_substitute(variables)
        return PLACEHOLDER.sub(lambda found: " ".join(params.get(found["name"], [found[0]])), text)

    for name, text in counted(job.settings.get("env", {})).items():
        variables[name] = filled(text)
        yield variables[name]
    yield from (item for items in params.values() for item in items)
    for command in commands:
        yield from (filled(command), filled(re.sub("[\"']", "", command)))


def _paths_in(text: str) -> Iterator[Path]:
    for name in map(
        os.path.expanduser, {text, *WHOLE_PATH.findall(text), *QUOTED_PATH.findall(text)}
    ):
        if os.path.isabs(name):
            yield from map(Path, [name, *islice(glob.iglob(name), MOST_MATCHES)])


def _is_data(path: Path) -> bool:
    """An upgrade of a compiled program reruns nothing, as with one on PATH."""
    if not path.is_file() or is_system_file(path):
        return False
    with path.open("rb") as stream:
        return stream.read(len(PROGRAM_START)) != PROGRAM_START


def _is_untouched(path: Path, was: Mapping[str, Any]) -> bool:
    with suppress(OSError):
        status = path.stat()
        return (status.st_size, status.st_mtime_ns) == (was["size"], was["mtime_ns"])
    return False
