"""Keeps replaced outputs in the store's superseded/ folder, until `longhaul gc` removes them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from longhaul import durable
from longhaul.preemption import Paused
from longhaul.store import ownership
from longhaul.store.folders import SUPERSEDED, Store, TaskFolder, folder_name
from longhaul.store.lease import leased
from longhaul.store.receipt import RECEIPT, Receipt, write_receipt


def supersede(folder: TaskFolder, receipt: Receipt, store: Store) -> Path:
    """Move an outdated task's folder to superseded/ before a rerun. The caller holds its lease."""
    superseded = _superseded(receipt, store)
    ownership.mark(folder.path)
    superseded.parent.mkdir(parents=True, exist_ok=True)
    if ownership.is_ours(superseded):
        ownership.rename_aside(superseded, "")
    durable.rename(folder.path, superseded)
    durable.flush(folder.path.parent)
    return superseded


def keep_last_copy(receipt: Receipt, copies: Mapping[str, Path], store: Store) -> None:
    """Before `copies` are deleted, put back in the store any of them that it has lost."""
    folder, superseded = (
        store.folder(receipt.stage, receipt.name, receipt.key),
        _superseded(receipt, store),
    )
    stored = folder.receipt()
    is_same = stored is not None and stored.digest == receipt.digest
    lost = set(copies).intersection(
        receipt.missing(superseded), *[receipt.missing(folder.path)] * is_same
    )
    if not lost:
        return
    if len(copies) == len(receipt.outputs) and (is_same or not stored):
        # If a job holds the lease, it is rerunning the task, so these copies go to superseded/.
        with suppress(Paused), leased(store.lock(receipt.key), should_stop=lambda: True) as lease:
            if folder.receipt() == stored:
                _link(copies, folder.path)
                write_receipt(folder.receipt_path, receipt, lease.check)
                return
    _link(copies, superseded)
    write_receipt(superseded / RECEIPT, receipt, lambda: None)


def _link(copies: Mapping[str, Path], folder: Path) -> None:
    ownership.mark(folder)
    for name, copy in copies.items():
        durable.link_or_copy(copy, folder / name)


def _superseded(receipt: Receipt, store: Store) -> Path:
    name = f"{folder_name(receipt.name, receipt.key)}.{receipt.digest[:8]}"
    return store.root / SUPERSEDED / receipt.stage / name
