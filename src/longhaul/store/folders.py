"""The store's layout, and finding a task in it by its key."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from longhaul import durable
from longhaul.store.receipt import RECEIPT, Receipt, read_receipt
from longhaul.store.staleness import Ancestry

KEY_CHARACTERS = 16
LABEL = re.compile(rf"[^.].*-[0-9a-f]{{{KEY_CHARACTERS}}}")
# Top-level folders of the store that do not belong to a stage.
PARTS, LOCKS, NAMES, DAMAGED, TRASH = "parts", "locks", "names", "damaged", "trash"
SUPERSEDED = "superseded"
RESERVED_FOLDERS = {PARTS, LOCKS, NAMES, DAMAGED, SUPERSEDED, TRASH, "code"}
# A training task's latest checkpoint, in its work folder.
CHECKPOINT = "checkpoint.pt"


def folder_name(name: str, key: str) -> str:
    return f"{name}-{key[:KEY_CHARACTERS]}"


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    store: "Store | None" = field(default=None, compare=False, repr=False)

    @property
    def stage(self) -> str:
        return self.path.parent.name

    @property
    def name(self) -> str:
        return self.path.name.rpartition("-")[0]

    @property
    def short_key(self) -> str:
        return self.path.name.rpartition("-")[2]

    @property
    def work(self) -> Path:
        """Checkpoints and partial files. It survives a kill, and is removed on success."""
        return self.path / "work"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def receipt_path(self) -> Path:
        return self.path / RECEIPT

    @property
    def previous_receipt_path(self) -> Path:
        """Where a purged task's receipt is kept while the task is rerun."""
        return self.work / RECEIPT

    @property
    def damage_path(self) -> Path:
        """Lists the files that were found damaged, until the task has been rerun."""
        return self.work / "damaged.json"

    def receipt(self) -> Receipt | None:
        return read_receipt(self.receipt_path)

    def receipt_contains(self, digest: str) -> bool:
        """Whether the receipt's text contains `digest`. This is much faster than parsing it."""
        try:
            with open(f"{self.path}/{RECEIPT}", "rb", buffering=0) as stream:
                return digest.encode() in stream.read()
        except (FileNotFoundError, NotADirectoryError):
            return False

    def finished(self) -> Receipt | None:
        """The receipt, or None if there is none, an output is purged, or the task is outdated."""
        receipt = self.receipt()
        if receipt is None or receipt.missing(self.path):
            return None
        return None if self.store and self.store.outdates(receipt) else receipt


class Store:
    """A snapshot of which tasks have folders. Each stage is listed once, on first use."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, dict[str, str]] = {}
        self._by_name: dict[str, dict[str, list[str]]] = {}

    @property
    def parts(self) -> Path:
        return self.root / PARTS

    def lock(self, key: str) -> Path:
        return self.root / LOCKS / key[:KEY_CHARACTERS]

    def folder(self, stage: str, name: str, key: str) -> TaskFolder:
        """A task's folder. The name is only a label: a folder with the same key is reused."""
        found = self._listing(stage).get(key[:KEY_CHARACTERS])
        return self._folder(stage, found or folder_name(name, key))

    def find(self, key: str, stages: Collection[str] | None = None) -> Receipt | None:
        """The receipt of the task with that key."""
        for stage in stages or self.stages:
            if entry := self._listing(stage).get(key[:KEY_CHARACTERS]):
                return self._folder(stage, entry).receipt()
        return None

    def outdates(self, receipt: Receipt) -> bool:
        return Ancestry(self.find).outdates(receipt)

    @cached_property
    def stages(self) -> list[str]:
        return [
            entry
            for entry in entries(self.root)
            if entry not in RESERVED_FOLDERS and os.access(self.root / entry, os.R_OK)
        ]

    def folders(self, stage: str) -> list[TaskFolder]:
        return [self._folder(stage, entry) for entry in self._listing(stage).values()]

    def folders_named(self, stage: str, name: str) -> list[TaskFolder]:
        """The folders of the tasks with this name, under any key."""
        if stage not in self._by_name:
            self._by_name[stage] = {}
            for entry in self._listing(stage).values():
                self._by_name[stage].setdefault(entry.rpartition("-")[0], []).append(entry)
        return [self._folder(stage, entry) for entry in self._by_name[stage].get(name, ())]

    def _folder(self, stage: str, entry: str) -> TaskFolder:
        return TaskFolder(self.root.joinpath(stage, entry), self)

    def _listing(self, stage: str) -> dict[str, str]:
        if stage not in self._listings:
            labels = filter(LABEL.fullmatch, entries(self.root / stage))
            self._listings[stage] = {label[-KEY_CHARACTERS:]: label for label in labels}
        return self._listings[stage]


def entries(folder: Path) -> list[str]:
    try:
        return sorted(durable.retry_stale(os.listdir, folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
