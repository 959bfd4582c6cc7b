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
    """Hard links to the parts in tasks' folders, named by key. They take no extra space."""

    folder: Path

    def obtain(self, key: str, target: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Puts the part at `target`, and returns its record.

        `make` is called only if the pool lacks the part. It writes `target`, and returns a record
        with the file's `bytes` and `sha256`.
        """
        path = self._record_path(key)
        if record := self.record(key):
            # `longhaul verify` may just have found it damaged and removed it.
            with suppress(FileNotFoundError):
                durable.link_or_copy(self.file(key, record), target)
                return record
        record = make()
        durable.link_or_copy(target, self.file(key, record))
        durable.write_json(path, stamp("part", VERSION) | record)
        return record

    def record(self, key: str) -> dict[str, Any] | None:
        """Returns the part's record, if the pool has the part."""
        path = self._record_path(key)
        if stored := durable.read_json(path):
            record = unstamp(stored, "part", VERSION, path)
            if durable.has_size(self.file(key, record), record["bytes"]):
                return record
        return None

    def fact(self, key: str) -> dict[str, Any] | None:
        """Returns the value that `remember` stored under that key, unless it has been purged."""
        stored = durable.read_json(self._record_path(key))
        return stored and unstamp(stored, "fact", VERSION, self._record_path(key))

    def remember(self, key: str, fact: dict[str, Any]) -> None:
        durable.write_json(self._record_path(key), stamp("fact", VERSION) | fact)

    def files(self) -> list[Path]:
        return self._listed("h5")

    def notes(self) -> list[Path]:
        """Returns the JSON files: parts' records, and remembered facts."""
        return self._listed("json")

    def _listed(self, suffix: str) -> list[Path]:
        found = self.folder.glob(f"??/*.{suffix}")
        return sorted(path for path in found if PART.fullmatch(f"{path.parent.name}/{path.name}"))

    @staticmethod
    def is_fact(path: Path) -> bool:
        kind = (durable.read_json(path) or {}).get("format")
        return bool(kind == stamp("fact", VERSION)["format"])

    @staticmethod
    def key_of(path: Path) -> str:
        return path.name.partition(".")[0]

    @staticmethod
    def sha256_start(file: Path) -> str:
        return file.stem.rpartition(".")[2]

    def _record_path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.json"

    def file(self, key: str, record: dict[str, Any]) -> Path:
        # Two machines may make one part at once and round differently, so the name has the digest.
        return self._record_path(key).with_suffix(f".{record['sha256'][:16]}.h5")
