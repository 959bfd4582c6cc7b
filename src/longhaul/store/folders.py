"""The store's layout, and finding a task in it by its key."""

import os
from dataclasses import dataclass
from pathlib import Path

from longhaul.store.receipt import RECEIPT, Receipt, read_receipt

KEY_CHARACTERS = 16


def folder_name(name: str, key: str) -> str:
    return f"{name}-{key[:KEY_CHARACTERS]}"


@dataclass(frozen=True)
class TaskFolder:
    path: Path

    @property
    def work(self) -> Path:
        """Checkpoints and partial files. It outlasts a kill, and goes when the task is done."""
        return self.path / "work"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def receipt_path(self) -> Path:
        return self.path / RECEIPT

    @property
    def former_receipt_path(self) -> Path:
        """Where the receipt of a purged task waits while the task is made again."""
        return self.work / RECEIPT

    def receipt(self) -> Receipt | None:
        return read_receipt(self.receipt_path)

    def finished(self) -> Receipt | None:
        """The receipt, if there is one and no file has been purged from under it."""
        receipt = self.receipt()
        return receipt if receipt and not receipt.missing(self.path) else None


class Store:
    """A snapshot of which tasks have folders. Each stage is listed once, when first asked for."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, dict[str, str]] = {}

    @property
    def parts(self) -> Path:
        return self.root / "parts"

    def lock(self, key: str) -> Path:
        return self.root / "locks" / key[:KEY_CHARACTERS]

    def folder(self, stage: str, name: str, key: str) -> TaskFolder:
        """A task's folder. The name is only a label: the same key under another name serves."""
        found = self._listing(stage).get(key[:KEY_CHARACTERS])
        return TaskFolder(self.root / stage / (found or folder_name(name, key)))

    def folders(self, stage: str) -> list[TaskFolder]:
        return [TaskFolder(self.root / stage / entry) for entry in self._listing(stage).values()]

    def namesakes(self, stage: str, name: str) -> list[TaskFolder]:
        """The folders that this name has had, under any key."""
        return [
            TaskFolder(self.root / stage / entry)
            for key, entry in self._listing(stage).items()
            if entry == folder_name(name, key)
        ]

    def _listing(self, stage: str) -> dict[str, str]:
        if stage not in self._listings:
            try:
                entries = sorted(os.listdir(self.root / stage))
            except (FileNotFoundError, NotADirectoryError):
                entries = []
            self._listings[stage] = {entry.rpartition("-")[2]: entry for entry in entries}
        return self._listings[stage]
