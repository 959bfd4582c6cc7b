"""The folder that `longhaul watch` writes: its results, and the checkpoint that it resumes from."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.request import REJECTED
from longhaul.models.resumable_batches import Arrays
from longhaul.store.arrays import load_arrays, save_arrays
from longhaul.store.lease import holder, leased
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "watch", 1
RECORD, WORK = "watch.json", "work"


@dataclass(frozen=True)
class Checkpoint:
    count: int  # of the frames in it
    fingerprint: str  # of those frames
    state: Arrays


@dataclass(frozen=True)
class Output:
    path: Path
    scan: str  # the absolute path of its frames
    key: str  # of the model and the settings
    guard: Callable[[], None]

    @property
    def is_finished(self) -> bool:
        return bool(self._record().get("outputs"))

    def holds_result(self, identity: str) -> bool:
        """Whether it has the whole result for files of this identity."""
        record = self._record()
        sizes = record.get("outputs", {}).items()
        is_whole = all(durable.has_size(self.path / name, size) for name, size in sizes)
        return is_whole and (record.get("key"), record.get("files")) == (self.key, identity)

    def withdraw_result(self) -> None:
        for name in (*self._record().get("outputs", ()), REJECTED):
            (self.path / Path(name).name).unlink(missing_ok=True)
        self._write()

    def inference_folder(self, identity: str) -> Path:
        """Where the last step works. It keeps nothing of a step on other files or settings."""
        folder = self.path / WORK / f"infer-{self.key[:16]}-{identity[:16]}"
        for other in set(folder.parent.glob("infer-*")) - {folder}:
            shutil.rmtree(other)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def publish(self, paths: list[Path], identity: str) -> list[Path]:
        """Moves the results out of the inference folder, and then records them."""
        outputs = {path.name: path.stat().st_size for path in paths}
        # They are listed first, so that a kill leaves none that would not be withdrawn.
        self._write(outputs=outputs)
        for path in paths:
            durable.rename(path, self.path / path.name)
        self._write(outputs=outputs, key=self.key, files=identity)
        shutil.rmtree(self.inference_folder(identity))
        return [self.path / name for name in outputs]

    def save(self, checkpoint: Checkpoint) -> None:
        about = {"key": self.key, "count": checkpoint.count, "fingerprint": checkpoint.fingerprint}
        arrays = {f"watch_{name}": np.asarray(value) for name, value in about.items()}
        save_arrays(self._checkpoint, KIND, VERSION, {**checkpoint.state, **arrays}, self.guard)

    def load(self) -> Checkpoint | None:
        state = load_arrays(self._checkpoint, KIND, VERSION)
        if state is None or str(state.pop("watch_key")) != self.key:
            return None
        return Checkpoint(int(state.pop("watch_count")), str(state.pop("watch_fingerprint")), state)

    def forget_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    @property
    def _checkpoint(self) -> Path:
        return self.path / WORK / "checkpoint.npz"

    def _record(self) -> dict[str, Any]:
        record = durable.read_json(self.path / RECORD)
        return unstamp(record, KIND, VERSION, self.path / RECORD) if record else {}

    def _write(self, **result: Any) -> None:
        record = stamp(KIND, VERSION) | {"scan": self.scan} | result
        durable.write_json(self.path / RECORD, record, self.guard)


@contextmanager
def claimed(path: Path, scan: Path, key: str) -> Iterator[Output]:
    """Yields the folder, unless it has files of someone else, or another command is using it."""
    output = Output(path, os.path.abspath(scan), key, lambda: None)
    if not (earlier := output._record().get("scan")):
        names = (each for each in path.iterdir()) if path.is_dir() else [path] * path.exists()
        if any(not each.match(durable.UNFINISHED_PATTERN) for each in names):
            raise LonghaulError(f"{path} is not an empty folder. Name one, with --out.")
        output._write()
    elif earlier != output.scan:
        raise LonghaulError(f"{path} has the image of {earlier}. Name another folder, with --out.")
    if owner := holder(lock := path / WORK / "lease"):
        raise LonghaulError(f"{owner} is already writing {path}. Stop it, or name another --out.")
    with leased(lock) as lease:
        for folder in (path, path / WORK):
            durable.remove_unfinished(folder)
        yield Output(path, output.scan, key, lease.check)
