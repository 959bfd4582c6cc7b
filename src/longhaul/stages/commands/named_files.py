"""Files that a command names by their whole paths, and that are in no key.

Only running it tells one that it reads from one that it writes. So its receipt records those that
it has left as they were, and the task is outdated once one of them changes.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul.store.digests import signature
from longhaul.store.outdating import file_record
from longhaul.store.system_files import is_system_file

WHOLE_PATH = re.compile(r"""(?<![\w}./:~-])~?/[^\s"'`;&|<>(),]+""")
QUOTED_PATH = re.compile(r"""["'](/[^"'\n]+)["']""")
PROGRAM_START = b"\x7fELF"


class NamedFiles:
    def __init__(self, texts: Iterable[str], store: Path) -> None:
        """`texts` are commands, and the values of parameters and variables."""
        self._before: dict[Path, list[int]] = {}
        for text in map(os.path.expandvars, texts):
            for name in {text, *WHOLE_PATH.findall(text), *QUOTED_PATH.findall(text)}:
                with suppress(OSError, ValueError):
                    if (path := Path(os.path.expanduser(name))).is_absolute() and _is_data(
                        path, store
                    ):
                        self._before[path] = signature(path)

    def read(self) -> dict[str, dict[str, Any]]:
        found = {}
        for path, before in sorted(self._before.items()):
            with suppress(OSError):
                if signature(path) == before:
                    found[str(path)] = file_record(path)
        return found


def _is_data(path: Path, store: Path) -> bool:
    """An upgrade of a compiled program reruns nothing, as with one on PATH."""
    real = path.resolve()
    if not path.is_file() or is_system_file(real) or real.is_relative_to(store.resolve() / "run"):
        return False
    with path.open("rb") as stream:
        return stream.read(len(PROGRAM_START)) != PROGRAM_START
