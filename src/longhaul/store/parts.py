"""Parts: pieces of a task's result with keys of their own, so that other tasks can reuse them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.store.ownership import PART
from longhaul.store.versions import stamp, unstamp

VERSION = 1


@dataclass(frozen=True)
class PartPool:
    """Hard links to the parts in tasks' folders, named by key. They take no space of their own."""

    folder: Path

    def obtain(self, key: str, target: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Put the part at `target`, and return its record.

        `make` is called only if the pool lacks the part. It writes `target`, and returns a
        record that holds the file's `bytes` and `sha256`.
        """
        note = self._note(key)
        if record := self.record(key):
            # It may just have been found damaged, and taken away.
            with suppress(FileNotFoundError):
                durable.link_or_copy(self.file(key, record), target)
                return record
        record = make()
        durable.link_or_copy(target, self.file(key, record))
        durable.write_json(note, stamp("part", VERSION) | record)
        return record

    def record(self, key: str) -> dict[str, Any] | None:
        """The part's record, if the pool holds the part."""
        note = self._note(key)
        if stored := durable.read_json(note):
            record = unstamp(stored, "part", VERSION, note)
            if durable.has_size(self.file(key, record), record["bytes"]):
                return record
        return None

    def fact(self, key: str) -> dict[str, Any] | None:
        """What `remember` was told under that key, unless it has been purged."""
        stored = durable.read_json(self._note(key))
        return stored and unstamp(stored, "fact", VERSION, self._note(key))

    def remember(self, key: str, fact: dict[str, Any]) -> None:
        durable.write_json(self._note(key), stamp("fact", VERSION) | fact)

    def files(self) -> list[Path]:
        return self._listed("h5")

    def notes(self) -> list[Path]:
        """Parts' records and facts."""
        return self._listed("json")

    def _listed(self, ending: str) -> list[Path]:
        found = self.folder.glob(f"??/*.{ending}")
        return sorted(path for path in found if PART.fullmatch(f"{path.parent.name}/{path.name}"))

    @staticmethod
    def is_fact(note: Path) -> bool:
        kind = (durable.read_json(note) or {}).get("format")
        return bool(kind == stamp("fact", VERSION)["format"])

    @staticmethod
    def key_of(path: Path) -> str:
        return path.name.partition(".")[0]

    @staticmethod
    def sha256_start(file: Path) -> str:
        return file.stem.rpartition(".")[2]

    def _note(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.json"

    def file(self, key: str, record: dict[str, Any]) -> Path:
        # Two machines may make one part at once and round differently: each keeps its own name.
        return self._note(key).with_suffix(f".{record['sha256'][:16]}.h5")
