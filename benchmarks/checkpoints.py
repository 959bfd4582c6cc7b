"""What checkpoints cost the published PtychoNN at the default interval, as a share of training.

The trainer runs as it does in a job, but saves after every step. Each save is timed whole: the
checks, the checksum, the flushes and the renames. A save's cost does not depend on the steps
before it, so the share is its time over the interval. Pass a folder to measure another disk.
"""

import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from longhaul.models.ptychonn.network import build
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.preemption import Preemption
from longhaul.prepare.samples import FRAMES, LABELS, SYNTHETIC
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.store.folders import TaskFolder
from longhaul.training.checkpoint import LATEST, Checkpoints
from longhaul.training.devices import open_device
from longhaul.training.distributed import ProcessGroup
from longhaul.training.loop import Trainer
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep

TARGET = 0.01
EPOCHS, SHAPE = 8, (64, 64)


class TimedTrainer(Trainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.saves_s = []

    def _save(self):
        self.saves_s.append(super()._save())
        return self.saves_s[-1]


def one_batch(folder, count):
    random = np.random.default_rng(0)
    samples = {
        FRAMES: random.poisson(20, (count, *SHAPE)).astype("f4"),
        LABELS: np.exp(1j * random.random((count, *SHAPE))).astype("c8"),
        SYNTHETIC: np.zeros(count, bool),
    }
    write_manifest(folder, [write_shard(folder / "0.h5", [samples], count)])
    return Dataset(folder)


def plain_write_s(path, data):
    began_s = time.perf_counter()
    with path.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return time.perf_counter() - began_s


def measure(root):
    settings = TrainSettings(epochs=EPOCHS, checkpoint_every_s=0)
    model = build(PtychoNNSettings(name="ptychonn", design="published"), {FRAMES: SHAPE})
    folder = TaskFolder(root / "task")
    data, device = one_batch(root, settings.batch_size), open_device("bench", "auto", 0, 1)
    checkpoints = Checkpoints(folder, {}, lambda: None)
    step = TrainStep("bench", model, settings, device, ProcessGroup(), len(data))
    trainer = TimedTrainer(step, checkpoints, Preemption())
    step_s = statistics.median(row["seconds"] for row in trainer.fit(data, None).history)
    # The first two lack the optimiser's state or the best weights.
    save_s, slowest_s = statistics.median(trainer.saves_s[2:]), max(trainer.saves_s)
    stored = (folder.work / LATEST).read_bytes()
    plain_s = statistics.median(plain_write_s(root / f"{n}.bin", stored) for n in range(5))
    interval_s = TrainSettings().checkpoint_every_s
    print(
        f"checkpoints of {len(stored) / 1e6:.0f} MB: {save_s * 1e3:.0f} ms each, which is "
        f"{save_s / step_s:.2f} steps, or {save_s / plain_s:.1f}× a plain write and flush. Every "
        f"{interval_s:.0f} s, that is {save_s / interval_s:.3%} of training, and "
        f"{slowest_s / interval_s:.3%} at the slowest (target: under {TARGET:.0%})"
    )
    return slowest_s / interval_s < TARGET


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
        sys.exit(not measure(Path(scratch)))
