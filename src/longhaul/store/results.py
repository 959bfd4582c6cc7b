"""A results folder holds copies of tasks' outputs, and an index of which tasks they came from."""

import os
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
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import redacted_receipt
from longhaul.store.staleness import Ancestry, among, changed_file
from longhaul.store.superseding import keep_last_copy
from longhaul.store.versions import stamp, unstamp

INDEX = ".longhaul.json"
VERSION = 1

# Task folders by (place, key). None means: make no new copy, but keep one that exists.
Originals = Mapping[tuple[str, str], TaskFolder | None]
# Each task's place and receipt.
Published = list[tuple[str, Receipt]]


class Results:
    """A results folder. Each task is published to a place: a subfolder, or "." for the top."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._published: Published = []
        # The files that longhaul may delete, including those of an interrupted copy.
        self._files: set[str] = set()
        # Each file's sha256 when it was copied.
        self._digests: dict[str, str] = {}
        self._is_redacted = True
        if stored := durable.read_json(folder / INDEX):
            self._load_index(unstamp(stored, "results", VERSION, folder / INDEX))

    def _load_index(self, index: dict[str, Any]) -> None:
        """Validate the index: it may come from someone else, and the files it names get deleted."""
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            published = [(entry["place"], Receipt(**entry["task"])) for entry in index["shown"]]
            self._published = [(place, redacted_receipt(receipt)) for place, receipt in published]
            self._is_redacted = self._published == published
            self._files, self._digests = set(index["files"]), dict(index["digests"])
            stored = (name for _, receipt in self._published for name in receipt.outputs)
            tasks = (f"{each.stage}/{each.name}-{each.key}" for _, each in self._published)
            if all(
                map(_stays_inside, [*self._files, *_files_of(self._published), *stored, *tasks])
            ):
                return
        raise LonghaulError(
            f"{self.folder / INDEX} is damaged, or names a file outside its folder. Delete it, and "
            "run the same command."
        )

    @property
    def files(self) -> set[Path]:
        """The files that longhaul has copied here."""
        return {self.folder / name for name in self._files}

    @property
    def keys(self) -> set[str]:
        return {receipt.key for _, receipt in self._published}

    def keys_by_file(self) -> dict[Path, str]:
        """Each published file, with the key of the task that it is from."""
        return {
            path: receipt.key
            for place, receipt in self._published
            for path in self._paths(place, receipt).values()
        }

    def copies(self) -> dict[Path, dict[str, Any]]:
        """Each published file, with the size and sha256 that it should have."""
        return {
            self.folder / place / name: output
            for place, receipt in self._published
            for name, output in _as_published(receipt).outputs.items()
        }

    def receipts_in(self, place: str) -> list[Receipt]:
        """The receipts of the tasks whose outputs are all present in that place."""
        here = [receipt for its_place, receipt in self._published if its_place == place]
        return [each for each in here if not _as_published(each).missing(self.folder / place)]

    def with_key(self, key: str) -> Published:
        return [
            (p, each) for p, each in self._published if each.key == key and self.receipt_of(p, key)
        ]

    def receipt_of(self, place: str, key: str) -> Receipt | None:
        return next((receipt for receipt in self.receipts_in(place) if receipt.key == key), None)

    def state(self, tasks: Originals, store: Store) -> tuple[set[tuple[str, str]], bool]:
        """Each published task's place and key, and whether `publish` would change nothing."""
        wanted = self._select(tasks, store)
        published = {(place, each.key) for place, each in self._already_published(wanted)}
        return published, self._is_up_to_date(wanted)

    def _is_up_to_date(self, wanted: Published) -> bool:
        is_complete = self._files == _files_of(wanted) and self._already_published(wanted) == wanted
        return is_complete and self._is_redacted

    def contains_only(self, tasks: Originals, store: Store) -> bool:
        """Whether `withdraw` would change nothing."""
        wanted = self._select(tasks, store)
        return not self._stale_files(wanted) and all(each in wanted for each in self._published)

    def publish(self, tasks: Originals, store: Store, guard: Callable[[], None]) -> None:
        """Copy the outputs of the given tasks that are finished, and remove all other copies."""
        if self._is_up_to_date(wanted := self._select(tasks, store)):
            return  # Another job has published them in the meantime.
        self._keep_only(wanted, store, guard)
        kept, digests = self._published, _digests_of(wanted)
        new = {self.folder / name: digests[name] for name in digests if name not in self._files}
        ownership.require_free(new)
        self._write_index(kept, digests, guard)
        for place, receipt in wanted:
            if (place, receipt) not in kept:
                # Skip files that an interrupted copy finished: an export is many large files.
                missing = {}
                for name, path in self._paths(place, receipt).items():
                    if not ownership.is_copy(path, receipt.outputs[name]["sha256"]):
                        ownership.keep_edited(path)
                        missing[name] = receipt.outputs[name]
                original = tasks[place, receipt.key]
                assert original
                target = self.folder / place
                copy_outputs(replace(receipt, outputs=missing), original.path, target, guard)
                # A rule that reads a folder goes by its time, which its subfolders do not change.
                within = {up for name in _files_of([(place, receipt)]) for up in Path(name).parents}
                for subfolder in within:
                    os.utime(self.folder / subfolder)
        self._write_index(wanted, digests, guard)

    def withdraw(self, tasks: Originals, store: Store, guard: Callable[[], None]) -> None:
        """Remove the copies that `publish` would remove, but copy nothing."""
        self._keep_only(self._select(tasks, store), store, guard)

    def remove(self, key: str | None, store: Store, guard: Callable[[], None]) -> None:
        """Remove the copies of the task with that key, or of all tasks if `key` is None."""
        others = [(place, each) for place, each in self._published if key and each.key != key]
        self._keep_only(others, store, guard)

    def _keep_only(self, wanted: Published, store: Store, guard: Callable[[], None]) -> None:
        """Remove old files first, so a kill never leaves one model beside another's metrics."""
        stale, kept = self._stale_files(wanted), self._already_published(wanted)
        paths = {name: self.folder / name for name in stale}
        intact = {p for name, p in paths.items() if ownership.is_copy(p, self._digests.get(name))}
        for place, receipt in self._published:
            copies = self._paths(place, receipt)
            if intact.intersection(copies.values()):
                usable = {
                    name: path
                    for name, path in copies.items()
                    if path in intact or ownership.is_copy(path, receipt.outputs[name]["sha256"])
                }
                keep_last_copy(receipt, usable, store)
        if kept != self._published:
            self._write_index(kept, {n: self._digests.get(n, "") for n in self._files}, guard)
        for folder in {self.folder, *((self.folder / name).parent for name in self._files)}:
            durable.remove_unfinished(folder)
        for name, path in paths.items():
            if path not in intact:
                ownership.keep_edited(path)
            self._remove(name)
        if stale:
            self._write_index(kept, {n: self._digests[n] for n in self._files - stale}, guard)

    def _stale_files(self, wanted: Published) -> set[str]:
        """The copied files that are not among `wanted`'s outputs with the same sha256."""
        return self._files - dict(_digests_of(wanted).items() & self._digests.items()).keys()

    def _already_published(self, wanted: Published) -> Published:
        return [(place, each) for place, each in wanted if self.receipt_of(place, each.key) == each]

    def _paths(self, place: str, receipt: Receipt) -> dict[str, Path]:
        """Map each output's name to the path of its copy."""
        published = (self.folder / place / name for name in _as_published(receipt).outputs)
        return dict(zip(receipt.outputs, published, strict=True))

    def _select(self, tasks: Originals, store: Store) -> Published:
        # Keep a copy whose original has been purged from the store.
        wanted = [
            (place, redacted_receipt(receipt))
            for (place, key), folder in tasks.items()
            if (receipt := (folder and folder.finished()) or self.receipt_of(place, key))
        ]
        # Keep the predictions for a dataset that was removed from the config, as long as their
        # model is still published.
        identities, places = {r.identity for _, r in wanted}, {place for place, _ in tasks}
        wanted += [
            (place, receipt)
            for place, receipt in self._published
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
        self, published: Published, digests: dict[str, str], guard: Callable[[], None]
    ) -> None:
        index = {
            "files": sorted(digests),
            "digests": digests,
            "shown": [{"place": place, "task": asdict(receipt)} for place, receipt in published],
        }
        durable.write_json(self.folder / INDEX, stamp("results", VERSION) | index, guard)
        self._published, self._files, self._digests = published, set(digests), digests


def originals(store: Store, tasks: Iterable[Mapping[str, Any]]) -> Originals:
    """The folders of a publish job's tasks, with None where a success check has not passed."""

    def folder(task: Mapping[str, Any]) -> TaskFolder:
        return store.folder(task["stage"], task["name"], task["key"])

    return {
        (task["place"], task["key"]): folder(task)
        if all(folder(success_check).finished() for success_check in task.get("gates", ()))
        else None
        for task in tasks
    }


def outdated_error(receipt: Receipt) -> LonghaulError:
    """The error for a task that became outdated while the command that needs it was running."""
    title = f"{receipt.stage} {receipt.name}"
    if file := changed_file(receipt):
        return LonghaulError(
            f"{file} has changed since {title} read it. Run the same command again or, if that "
            "file does not affect the result, list it in the stage's `untracked`."
        )
    return LonghaulError(
        f"An input of {title} has just been rebuilt, and its content changed. Run the same "
        "command again to update it."
    )


def results_lease(
    folder: Path, state: Path, *, print_waiting: bool = False
) -> AbstractContextManager[Lease]:
    """The lease on a results folder. `state` is the project's state folder.

    Set `print_waiting` in Snakemake's own process, where longhaul's log is not shown.
    """
    lock = state / "locks" / checksum(str(folder))[:16]
    if print_waiting and (owner := living_owner(lock)):
        print(f"Waiting for {owner}, which is changing {folder}.", file=sys.stderr)
    return leased(lock, owner_is="at work on the same results folder")


def copy_outputs(
    receipt: Receipt, source: Path, target: Path, guard: Callable[[], None], *, back: bool = False
) -> None:
    """Copy a task's outputs to results/, or `back` to the store, and verify their sha256."""
    for stored, published in zip(receipt.outputs, _as_published(receipt).outputs, strict=True):
        output = receipt.outputs[stored]
        name, copy = (published, stored) if back else (stored, published)
        with durable.replacing(target / copy, guard) as temporary:
            shutil.copyfile(source / name, temporary)
            # Keep the executable bits, since a user's stage may have built a program.
            temporary.chmod(temporary.stat().st_mode | (source / name).stat().st_mode & 0o111)
            if durable.file_digest(temporary) != output["sha256"]:
                raise LonghaulError(
                    f"{source / name} has changed since its receipt was written. Delete it, or "
                    "run `longhaul verify` to find all damaged files. Then run the same command."
                )


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _files_of(published: Published) -> set[str]:
    return set(_digests_of(published))


def _digests_of(published: Published) -> dict[str, str]:
    return {
        Path(place, name).as_posix(): output["sha256"]
        for place, receipt in published
        for name, output in _as_published(receipt).outputs.items()
    }


def _as_published(receipt: Receipt) -> Receipt:
    """The receipt with its outputs named as in results/.

    A user's stage writes to a subfolder, so that no output can clash with its receipt. The
    published copy omits that subfolder.
    """
    if receipt.stage != "run":
        return receipt
    return replace(receipt, outputs={n.partition("/")[2]: o for n, o in receipt.outputs.items()})
