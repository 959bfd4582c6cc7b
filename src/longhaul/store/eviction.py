"""Evicts files that a user's command has modified from the store, as a purge would."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from longhaul.store.folders import Store
from longhaul.store.parts import PartPool


def evict(root: Path, changed: Mapping[Path, str]) -> None:
    """Deletes the changed files. `changed` maps each to the sha256 that it should have.

    Their other hard links go first, or the task would be rebuilt by linking one of them.
    """
    store, sha256s = Store(root), set(changed.values())
    inodes = {(status.st_dev, status.st_ino) for status in map(os.stat, changed)}
    others = PartPool(store.parts).files()
    for folder in (each for stage in store.stages for each in store.folders(stage)):
        outputs = receipt.outputs if (receipt := folder.receipt()) else {}
        others += [folder.path / name for name in outputs if outputs[name]["sha256"] in sha256s]
    for path in [*(other for other in others if other not in changed), *changed]:
        with suppress(FileNotFoundError):
            if ((status := path.stat()).st_dev, status.st_ino) in inodes:
                path.unlink()
