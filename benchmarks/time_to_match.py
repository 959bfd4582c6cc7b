"""The time until PtychoNN's held-out phase error is as low as the plain script's ever gets.

Both start from the reconstruction that gives the labels. Ours is the whole command `snakemake
train_…` with the shipped recipe: start-up, synthesis, shards and training. The plain script is
timed over its epochs alone, up to the one that is best on the held-out region, where it is scored
off the clock. It takes batches of 16, as the paper's 64 would give it only five steps an epoch.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch

from benchmarks import plain, real_scans
from benchmarks.measuring import apart, report
from benchmarks.real_scans import NAME
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.scoring import Picture, PictureStitcher, scores
from longhaul.shards import Dataset

TARGET = 10
SEEDS = (0, 1, 2)
BATCH, STITCHED = 16, (32, 32)


def ours(project, seed):
    """Its seconds and its error. Each seed synthesises frames of its own."""
    steps = real_scans.steps_of(project)
    next(step for step in steps if "synthesise" in step)["synthesise"]["seed"] = seed
    over = {f"datasets.{NAME}.prepare": steps, f"experiments.{NAME}.train.seed": seed}
    began = time.perf_counter()
    run = project.run(f"train_{NAME}", over=over)
    seconds = time.perf_counter() - began
    assert run.stages == ["prepare", "shard", "train"], run.stages
    project.run(f"infer_{NAME}", over=over)
    return seconds, project.metrics(NAME)["phase_mse"]


def tensors(shards, split):
    samples = Dataset(shards, split).read(slice(None))
    columns = samples["frames"], np.abs(samples["labels"]), np.angle(samples["labels"])
    return tuple(torch.tensor(column, dtype=torch.float32) for column in columns)


def baseline(shards, predictions, seed):
    """For each epoch, the seconds up to its end and the error, against the reference of ours."""
    with h5py.File(predictions) as file:
        reference = Picture(file["reference/amplitude"][:], file["reference/phase"][:])
        region = file["stitched/held_out"][:]
        canvas = Canvas(tuple(file.attrs["origin_px"]), region.shape)
    positions = Dataset(shards, "test").read(slice(None))["positions"]
    train, val, (frames, *_) = (tensors(shards, split) for split in ("train", "val", "test"))
    torch.manual_seed(seed)
    network, course, seconds = plain.PtychoNN(), [], 0.0
    network.BATCH, began = BATCH, time.perf_counter()
    for _ in plain.train(network, train, val):
        seconds += time.perf_counter() - began
        stitcher = PictureStitcher(canvas, STITCHED)
        stitcher.add(*plain.infer(network, frames), positions)
        course.append((seconds, scores(stitcher.picture(), reference, region)["phase_mse"]))
        began = time.perf_counter()
    return course


def compare(project):
    project.run(f"shard_{NAME}", over=real_scans.without_synthesis(project))
    shards, ratios = project.task("shard"), []
    for seed in SEEDS:
        seconds, error = ours(project, seed)
        course = apart(baseline, shards, project.results / NAME / "predictions.h5", seed)
        best_s, best = min(course, key=lambda epoch: epoch[1])
        ratios.append(best_s / seconds if error <= best else 0.0)
        report(
            f"seed {seed}",
            f"{error:.4f} in {seconds:.1f} s, against {best:.4f} after {best_s:.0f} s of "
            f"{course[-1][0]:.0f}: {ratios[-1]:.1f}×",
        )
    median = statistics.median(ratios)
    return report("median", f"{median:.1f}×", f"{TARGET}×", median >= TARGET)


def main():
    scans = {scan.__name__: scan for scan in (real_scans.star, real_scans.run_1084)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(scans))
    met = []
    for name in parser.parse_args().names or scans:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            met.append(compare(scans[name](Path(scratch))))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
