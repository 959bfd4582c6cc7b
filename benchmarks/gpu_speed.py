"""The last part of `make gpu-check`: samples a second and idle share, ours and the plain script's.

Of three epochs, the first warms up and the second is timed. The third runs under torch's profiler,
which slows the host and not the kernels. So the idle share is the part of the second epoch's time
that the third's kernels and copies would not fill.
"""

import math
import time

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import plain
from benchmarks.measuring import report
from longhaul import registry
from longhaul.config.models import ModelChoice
from longhaul.importing import import_object
from longhaul.preemption import Preemption
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.store.folders import TaskFolder
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.distributed import ProcessGroup
from longhaul.training.loop import Trainer
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep

EPOCHS = 3


class Meter:
    """It takes the place of the trainer's `HistoryWriter`, to learn when an epoch ends."""

    def __init__(self, device):
        self.ends_s, self.is_gpu = [], device.type == "cuda"
        self.profiler = profile(activities=[ProfilerActivity.CUDA]) if self.is_gpu else None

    def start(self, state):
        pass

    def add_epoch(self, state=None):
        if self.is_gpu:
            torch.cuda.synchronize()
        self.ends_s.append(time.perf_counter())
        if self.is_gpu and len(self.ends_s) > 1:
            (self.profiler.start if len(self.ends_s) == 2 else self.profiler.stop)()

    def summary(self, samples):
        seconds = self.ends_s[1] - self.ends_s[0]
        rate = f"{samples / seconds:,.0f} samples/s"
        if not self.is_gpu:
            return rate
        events = (each for each in self.profiler.events() if not each.is_user_annotation)
        kernels = (each.time_range for each in events if each.device_type == DeviceType.CUDA)
        if not (busy_s := covered((each.start, each.end) for each in kernels) / 1e6):
            return f"{rate} (the profiler saw no kernel, so the idle share is unknown)"
        return f"{rate}, GPU idle {max(0, 1 - busy_s / seconds):.0%}"


def covered(spans):
    """The length of their union, since a copy may run beside a kernel."""
    total, reached = 0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def cases(*, is_small):
    """Each model's settings, plain network, batch size, and samples for ours and for the plain."""
    random, width = np.random.default_rng(0), 1 if is_small else 32

    count, side = (4, 8) if is_small else (4096, 64)
    frames, amplitude, phase = random.random((3, count, side, side), "f4")
    samples = {"frames": frames, "labels": (amplitude * np.exp(1j * phase)).astype("c8")}
    model = {"name": "ptychonn", "design": "published", "width": width}
    yield model, plain.PtychoNN(width), min(count, 64), samples, (frames, amplitude, phase)

    count, side = (2, 32) if is_small else (128, 64)
    volumes = random.random((count, side, side, side), "f4")
    volumes[:, side // 2, side // 2, side // 2] = side**3  # The Bragg peak.
    model = {"name": "autophasenn", "size": side, "width": width}
    yield model, plain.AutoPhaseNN(width), min(count, 4), {"magnitude": volumes}, (volumes,)

    count, side = (2, 32) if is_small else (256, 256)
    images = random.random((count, 1, side, side), "f4")
    labels = (images[:, 0] > 0.5).astype("u1")
    model = {"name": "unet", "width": width, "image_shape": side, "loss": "ssce"}
    yield (
        model,
        plain.UNet(width),
        min(count, 8),
        {"image": images, "label": labels},
        (images, labels),
    )


def ours(model, batch_size, samples, device, folder):
    folder.mkdir()
    count = len(next(iter(samples.values())))
    write_manifest(folder, [write_shard(folder / "0.h5", [samples], count)])
    chosen = ModelChoice.model_validate({"model": model}).model
    shapes = {name: values.shape[1:] for name, values in samples.items()}
    network = import_object(registry.model(chosen.name).build)(chosen, shapes)
    settings, meter = TrainSettings(epochs=EPOCHS, batch_size=batch_size), Meter(device)
    step = TrainStep("check", network, settings, device, ProcessGroup(), count)
    checkpoints = Checkpoints(TaskFolder(folder / "task"), {}, lambda: None)
    Trainer(step, checkpoints, Preemption(), meter).fit(Dataset(folder), None)
    return meter.summary(count)


def theirs(network, batch_size, arrays, device):
    """With torch's default kernels, which need not be deterministic."""
    loss, meter, mode = network.to(device).loss, Meter(device), torch.get_deterministic_debug_mode()
    network.BATCH, network.loss = batch_size, lambda *batch: loss(*(x.to(device) for x in batch))
    torch.set_deterministic_debug_mode("default")
    for _ in plain.train(network, tuple(map(torch.from_numpy, arrays)), epochs=EPOCHS):
        meter.add_epoch()
    torch.set_deterministic_debug_mode(mode)
    return meter.summary(len(arrays[0]))


def compare(device, folder, *, is_small):
    for model, network, batch_size, samples, arrays in cases(is_small=is_small):
        own = ours(model, batch_size, samples, device, folder / f"speed of {model['name']}")
        report(model["name"], f"{own}; plain PyTorch {theirs(network, batch_size, arrays, device)}")
