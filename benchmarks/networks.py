"""The published networks' samples a second, in our trainer and in the plain script.

Both have all cores, the same samples and batches, and a process of their own. They take turns.
Of four short epochs, and four inferences, the last two count: memory settles in the others.
"""

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain
from benchmarks.measuring import apart, report
from longhaul import registry
from longhaul.config.models import ModelChoice
from longhaul.importing import import_object
from longhaul.preemption import Preemption
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.store.folders import TaskFolder
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.devices import autocast, open_device, precision_on
from longhaul.training.distributed import ProcessGroup
from longhaul.training.loop import Trainer
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep
from tests import scans, volumes

ROUNDS = 3


def frames():
    scan = scans.simulated(frame_px=64)["frames"][:128]
    labels = np.exp(1j * np.random.default_rng(0).random(scan.shape)).astype("c8")
    return {"frames": scan, "labels": labels, "synthetic": np.zeros(len(scan), bool)}


def magnitudes():
    crystals = [volumes.noisy(volumes.diffraction(seed))[0] for seed in range(4)]
    return {"magnitude": np.array(crystals, "f4")}


@dataclass
class Case:
    settings: dict
    plain: type
    samples: object
    batch: int
    target: float


PTYCHONN = {"name": "ptychonn", "design": "published", "input": "counts", "init": "torch"}
CASES = [
    Case(PTYCHONN, plain.PtychoNN, frames, 64, 2),
    # Not the paper's 16, whose steps take the plain script most of a minute.
    Case({"name": "autophasenn"}, plain.AutoPhaseNN, magnitudes, 4, 1.5),
]


def settled_s(work):
    ends = [(work(), time.perf_counter())[1] for _ in range(4)]
    return (ends[3] - ends[1]) / 2


def theirs(case, samples):
    inputs, *labels = (torch.from_numpy(v) for v in samples.values() if v.dtype != bool)
    tensors = (inputs, *(part for each in labels for part in (each.abs(), each.angle())))
    network = case.plain()
    network.BATCH, epochs = case.batch, plain.train(network, tensors)
    seconds = settled_s(epochs.__next__), settled_s(lambda: plain.infer(network, inputs))
    return [len(inputs) / each for each in seconds]


def built(case, samples):
    chosen = ModelChoice.model_validate({"model": case.settings}).model
    shapes = {name: values.shape[1:] for name, values in samples.items()}
    return import_object(registry.model(chosen.name).build)(chosen, shapes)


def ours(case, samples, precision):
    device = open_device("bench", "cpu", 0, torch.get_num_threads())
    model, inputs = built(case, samples), torch.from_numpy(next(iter(samples.values())))
    settings = TrainSettings(epochs=4, batch_size=case.batch, precision=precision)
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_manifest(root, [write_shard(root / "0.h5", [samples], len(inputs))])
        checkpoints = Checkpoints(TaskFolder(root / "task"), {}, lambda: None)
        step = TrainStep("bench", model, settings, device, ProcessGroup(), len(inputs))
        trainer = Trainer(step, checkpoints, Preemption())
        history = trainer.fit(Dataset(root), None).history
    training_s = statistics.mean(row["seconds"] for row in history[2:])

    @torch.inference_mode()
    def infer():
        with autocast(device, precision):
            outputs = [model(batch.clone()) for batch in inputs.split(case.batch)]
        return [torch.cat(pieces).numpy() for pieces in zip(*outputs, strict=True)]

    model.eval()
    return [len(inputs) / each for each in (training_s, settled_s(infer))]


def operations(case, samples):
    """Of our convolutions and matrix products, to train on a sample and to infer it."""
    model = built(case, samples)
    batch = {name: torch.from_numpy(values[:2]) for name, values in samples.items()}
    with FlopCounterMode(display=False) as training:
        model.loss(batch).backward()
    with FlopCounterMode(display=False) as inference:
        model(batch[model.fields[0]])
    return training.get_total_flops() / 2, inference.get_total_flops() / 2


def limit():
    """The operations a second of a large float32 convolution or product, whichever is higher."""
    images = torch.rand(32, 128, 32, 32).to(memory_format=torch.channels_last)
    weights, square = torch.rand(128, 128, 3, 3), torch.rand(2048, 2048)
    ways = {
        2 * images.numel() * 128 * 9: lambda: torch.conv2d(images, weights, padding=1),
        2 * 2048**3: lambda: square @ square,
    }
    return max(count / settled_s(way) for count, way in ways.items() for _ in range(5))


def compare(case, precision, most):
    samples = case.samples()
    rounds = [
        (*apart(ours, case, samples, precision), *apart(theirs, case, samples))
        for _ in range(ROUNDS)
    ]
    rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
    print(f"{case.settings['name']}, ours in {precision}", flush=True)
    rows = zip(("training", "inference"), rates, rates[2:], operations(case, samples), strict=False)
    return [
        report(
            what,
            f"{fast:.3g} samples/s against {slow:.3g}, {fast / slow:.2f}×; {count / 1e9:.3g} GFLOP "
            f"a sample, so {count * fast / most:.0%} of the limit",
            f"{case.target}×",
            fast / slow >= case.target,
        )
        for what, fast, slow, count in rows
    ]


def main():
    most = limit()
    print(f"The float32 limit: {most / 1e9:.0f} GFLOP/s")
    precisions = dict.fromkeys(["float32", precision_on(torch.device("cpu"), "auto")])
    met = [compare(case, precision, most) for case in CASES for precision in precisions]
    return all(map(all, met))


if __name__ == "__main__":
    sys.exit(not main())
