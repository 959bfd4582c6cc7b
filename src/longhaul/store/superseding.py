"""Keeping outputs that have to make way, until `longhaul gc` is asked to remove them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from longhaul import durable
from longhaul.pacing import Paused
from longhaul.store import ownership
from longhaul.store.folders import SUPERSEDED, Store, TaskFolder, folder_name
from longhaul.store.lease import leased
from longhaul.store.receipt import RECEIPT, Receipt, write_receipt


def supersede(folder: TaskFolder, receipt: Receipt, store: Store) -> Path:
    """Move an outdated task out of the way of its next making. The caller holds its lease."""
    aside = _superseded(receipt, store)
    ownership.mark(folder.path)
    aside.parent.mkdir(parents=True, exist_ok=True)
    if ownership.is_ours(aside):
        ownership.rename_aside(aside, "")
    durable.rename(folder.path, aside)
    durable.flush(folder.path.parent)
    return aside


def keep_last_copy(receipt: Receipt, copies: Mapping[str, Path], store: Store) -> None:
    """Put those of a task's outputs that the store has lost back in it, before the `copies` go."""
    folder, aside = (
        store.folder(receipt.stage, receipt.name, receipt.key),
        _superseded(receipt, store),
    )
    stored = folder.receipt()
    is_same = stored is not None and stored.digest == receipt.digest
    lost = set(copies).intersection(
        receipt.missing(aside), *[receipt.missing(folder.path)] * is_same
    )
    if not lost:
        return
    if len(copies) == len(receipt.outputs) and (is_same or not stored):
        # If a job is making the task again, this making is superseded.
        with suppress(Paused), leased(store.lock(receipt.key), must_stop=lambda: True) as lease:
            if folder.receipt() == stored:
                _link(copies, folder.path)
                write_receipt(folder.receipt_path, receipt, lease.check)
                return
    _link(copies, aside)
    write_receipt(aside / RECEIPT, receipt, lambda: None)


def _link(copies: Mapping[str, Path], folder: Path) -> None:
    ownership.mark(folder)
    for name, copy in copies.items():
        durable.link_or_copy(copy, folder / name)


def _superseded(receipt: Receipt, store: Store) -> Path:
    name = f"{folder_name(receipt.name, receipt.key)}.{receipt.digest[:8]}"
    return store.root / SUPERSEDED / receipt.stage / name
