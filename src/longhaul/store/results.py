"""A results folder holds copies of tasks' outputs, and an index of which tasks they came from."""

import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store import ownership
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease, leased, living_owner
from longhaul.store.outdating import Ancestry, among
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import redacted_receipt
from longhaul.store.superseding import keep_last_copy
from longhaul.store.versions import stamp, unstamp

INDEX = ".longhaul.json"
VERSION = 1

# Tasks' folders by place and key. None where no copy may be made, though one that is there stays.
Originals = Mapping[tuple[str, str], TaskFolder | None]
# Each task's place and receipt.
Shown = list[tuple[str, Receipt]]


class Results:
    """Each task is shown in a place: a subfolder, or "." for the folder itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shown: Shown = []
        # All files that are ours to delete, those of a copy that was cut short included.
        self._files: set[str] = set()
        # The sha256 with which each was copied.
        self._digests: dict[str, str] = {}
        self._is_redacted = True
        if stored := durable.read_json(folder / INDEX):
            self._take_over(unstamp(stored, "results", VERSION, folder / INDEX))

    def _take_over(self, index: dict[str, Any]) -> None:
        """The folder may have come from someone else, and the files that it names get deleted."""
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            shown = [(entry["place"], Receipt(**entry["task"])) for entry in index["shown"]]
            self._shown = [(place, redacted_receipt(receipt)) for place, receipt in shown]
            self._is_redacted = self._shown == shown
            self._files, self._digests = set(index["files"]), dict(index["digests"])
            stored = (name for _, receipt in self._shown for name in receipt.outputs)
            tasks = (f"{each.stage}/{each.name}-{each.key}" for _, each in self._shown)
            if all(map(_stays_inside, [*self._files, *_files_of(self._shown), *stored, *tasks])):
                return
        raise LonghaulError(
            f"{self.folder / INDEX} is damaged, or names a file outside its folder. Delete it, and "
            "run the same command."
        )

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @property
    def keys(self) -> set[str]:
        return {receipt.key for _, receipt in self._shown}

    def copies(self) -> dict[Path, dict[str, Any]]:
        """Each file that is shown, with the size and sha256 that it should have."""
        return {
            self.folder / place / name: output
            for place, receipt in self._shown
            for name, output in _as_shown(receipt).outputs.items()
        }

    def receipts_in(self, place: str) -> list[Receipt]:
        """Those of the tasks that have whole copies in that place."""
        here = [receipt for shown_place, receipt in self._shown if shown_place == place]
        return [each for each in here if not _as_shown(each).missing(self.folder / place)]

    def with_key(self, key: str) -> Shown:
        return [(p, each) for p, each in self._shown if each.key == key and self.holding(p, key)]

    def holding(self, place: str, key: str) -> Receipt | None:
        return next((receipt for receipt in self.receipts_in(place) if receipt.key == key), None)

    def shows(self, tasks: Originals, store: Store) -> bool:
        """Whether `show` would change nothing."""
        wanted = self._choose(tasks, store)
        is_whole = self._files == _files_of(wanted) and self._held(wanted) == wanted
        return is_whole and self._is_redacted

    def shows_only(self, tasks: Originals, store: Store) -> bool:
        """Whether `withdraw` would change nothing."""
        wanted = self._choose(tasks, store)
        return not self._unlike(wanted) and all(each in wanted for each in self._shown)

    def show(self, tasks: Originals, store: Store, guard: Callable[[], None]) -> None:
        """Show those of the tasks that are done, and no others."""
        if self.shows(tasks, store):
            return  # Another command has been here meanwhile.
        wanted = self._choose(tasks, store)
        self._keep_only(wanted, store, guard)
        kept, digests = self._shown, _digests_of(wanted)
        new = {self.folder / name: digests[name] for name in digests if name not in self._files}
        ownership.require_free(new)
        self._write_index(kept, digests, guard)
        for place, receipt in wanted:
            if (place, receipt) not in kept:
                # An export is many large files, of which a killed copy leaves most.
                lacking = {}
                for name, path in self._paths(place, receipt).items():
                    if not ownership.is_copy(path, receipt.outputs[name]["sha256"]):
                        ownership.keep_edited(path)
                        lacking[name] = receipt.outputs[name]
                original = tasks[place, receipt.key]
                assert original
                target = self.folder / place
                copy_outputs(replace(receipt, outputs=lacking), original.path, target, guard)
        self._write_index(wanted, digests, guard)

    def withdraw(self, tasks: Originals, store: Store, guard: Callable[[], None]) -> None:
        """Take away what `show` would, and copy nothing."""
        self._keep_only(self._choose(tasks, store), store, guard)

    def _keep_only(self, wanted: Shown, store: Store, guard: Callable[[], None]) -> None:
        """Old files go first, so that a kill never leaves one model beside another's metrics."""
        going, kept = self._unlike(wanted), self._held(wanted)
        paths = {name: self.folder / name for name in going}
        intact = {p for name, p in paths.items() if ownership.is_copy(p, self._digests.get(name))}
        for place, receipt in self._shown:
            copies = self._paths(place, receipt)
            if intact.intersection(copies.values()):
                sound = {
                    name: path
                    for name, path in copies.items()
                    if path in intact or ownership.is_copy(path, receipt.outputs[name]["sha256"])
                }
                keep_last_copy(receipt, sound, store)
        if kept != self._shown:
            self._write_index(kept, {n: self._digests.get(n, "") for n in self._files}, guard)
        for folder in {self.folder, *((self.folder / name).parent for name in self._files)}:
            durable.remove_unfinished(folder)
        for name, path in paths.items():
            if path not in intact:
                ownership.keep_edited(path)
            self._remove(name)
        if going:
            self._write_index(kept, {n: self._digests[n] for n in self._files - going}, guard)

    def _unlike(self, wanted: Shown) -> set[str]:
        """The files that are ours, and that those tasks do not have just so."""
        return self._files - dict(_digests_of(wanted).items() & self._digests.items()).keys()

    def _held(self, wanted: Shown) -> Shown:
        return [(place, each) for place, each in wanted if self.holding(place, each.key) == each]

    def _paths(self, place: str, receipt: Receipt) -> dict[str, Path]:
        """Where each output's copy lies."""
        shown = (self.folder / place / name for name in _as_shown(receipt).outputs)
        return dict(zip(receipt.outputs, shown, strict=True))

    def _choose(self, tasks: Originals, store: Store) -> Shown:
        # A copy stays when the store has lost its original.
        wanted = [
            (place, redacted_receipt(receipt))
            for (place, key), folder in tasks.items()
            if (receipt := (folder and folder.finished()) or self.holding(place, key))
        ]
        # Yesterday's scan leaves the config, but its predictions hold while their model is shown.
        identities, places = {r.identity for _, r in wanted}, {place for place, _ in tasks}
        wanted += [
            (place, receipt)
            for place, receipt in self._shown
            if place not in places
            and receipt.stage != "run"
            and any(source["identity"] in identities for source in receipt.inputs.values())
            and not receipt.missing(self.folder / place)
        ]
        ancestry = Ancestry(among((receipt for _, receipt in wanted), store.find))
        return [(place, receipt) for place, receipt in wanted if not ancestry.outdates(receipt)]

    def _remove(self, name: str) -> None:
        path = self.folder / name
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self.folder / folder).rmdir()

    def _write_index(
        self, shown: Shown, digests: dict[str, str], guard: Callable[[], None]
    ) -> None:
        index = {
            "files": sorted(digests),
            "digests": digests,
            "shown": [{"place": place, "task": asdict(receipt)} for place, receipt in shown],
        }
        durable.write_json(self.folder / INDEX, stamp("results", VERSION) | index, guard)
        self._shown, self._files, self._digests = shown, set(digests), digests


def originals(store: Store, tasks: Iterable[Mapping[str, Any]]) -> Originals:
    """Of a show job's tasks. One that has `gates` is copied only once all of those are passed."""

    def folder(task: Mapping[str, Any]) -> TaskFolder:
        return store.folder(task["stage"], task["name"], task["key"])

    return {
        (task["place"], task["key"]): folder(task)
        if all(folder(gate).finished() for gate in task.get("gates", ()))
        else None
        for task in tasks
    }


def changing(folder: Path, state: Path, *, aloud: bool = False) -> AbstractContextManager[Lease]:
    """The lease on a results folder. `state` is its project's.

    `aloud` is for Snakemake's own process, which shows nothing of our log.
    """
    lock = state / "locks" / checksum(str(folder))[:16]
    if aloud and (owner := living_owner(lock)):
        print(f"Waiting for {owner}, which is changing {folder}.", file=sys.stderr)
    return leased(lock, owner_is="at work on the same results folder")


def copy_outputs(
    receipt: Receipt, source: Path, target: Path, guard: Callable[[], None], *, back: bool = False
) -> None:
    """Copy a task's outputs to a place in results, or `back`, and hold them to its receipt."""
    for stored, shown in zip(receipt.outputs, _as_shown(receipt).outputs, strict=True):
        output, (name, copy) = receipt.outputs[stored], (shown, stored) if back else (stored, shown)
        with durable.replacing(target / copy, guard) as aside:
            shutil.copyfile(source / name, aside)
            # A user's stage may have built a program.
            aside.chmod(aside.stat().st_mode | (source / name).stat().st_mode & 0o111)
            if durable.file_digest(aside) != output["sha256"]:
                raise LonghaulError(
                    f"{source / name} has changed since its receipt was written. Delete it, or "
                    "have `longhaul verify` find all that is damaged; then run the same command."
                )


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _files_of(shown: Shown) -> set[str]:
    return set(_digests_of(shown))


def _digests_of(shown: Shown) -> dict[str, str]:
    return {
        Path(place, name).as_posix(): output["sha256"]
        for place, receipt in shown
        for name, output in _as_shown(receipt).outputs.items()
    }


def _as_shown(receipt: Receipt) -> Receipt:
    """A user's stage writes in a subfolder, to keep clear of its receipt. Its copy needs none."""
    if receipt.stage != "run":
        return receipt
    return replace(receipt, outputs={n.partition("/")[2]: o for n, o in receipt.outputs.items()})
