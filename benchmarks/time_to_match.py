"""The time until PtychoNN's held-out phase error is as low as the plain script's ever gets.

Both start from the reconstruction that gives the labels. Ours is the whole command `snakemake
train_…`: start-up, synthesis, shards and training. A one-cycle schedule has no usable model before
its end, so our course is a ladder of separate runs, each with more of the shipped recipe's
synthetic frames. The plain script is timed over its epochs alone, up to the one that is best on the
held-out region. Both are scored off the clock. The script takes batches of 16, as the paper's 64
would give it only five steps an epoch.
"""

import statistics
import sys
import time

import h5py
import numpy as np
import torch

from benchmarks import plain, real_scans
from benchmarks.measuring import apart, picked, report
from benchmarks.real_scans import NAME
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.scoring import scores, with_constant_of
from longhaul.models.ptychonn.stitching import Picture, Stitcher
from longhaul.shards import Dataset

TARGET = 10
SEEDS = (0, 1, 2)
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
BATCH, STITCHED = 16, (32, 32)


def ours(project, seed, share):
    """Its seconds and its error. No two runs have a synthetic frame in common."""
    steps = real_scans.steps_of(project)
    synthesis = next(step["synthesise"] for step in steps if "synthesise" in step)
    synthesis["count"] = round(synthesis["count"] * share)
    synthesis["seed"] = seed + len(SEEDS) * SHARES[::-1].index(share)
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
        stitcher = Stitcher(canvas, STITCHED)
        stitcher.add(*plain.infer(network, frames), positions)
        found = stitcher.averaged()
        fitted = with_constant_of(found, reference, ~region)
        course.append((seconds, scores(found, fitted, region)["phase_mse"]))
        began = time.perf_counter()
    return course


def compare(project):
    project.run(f"shard_{NAME}", over=real_scans.without_synthesis(project))
    shards, firsts, wholes = project.task("shard"), [], []
    for seed in SEEDS:
        ladder = [ours(project, seed, share) for share in SHARES]
        course = apart(baseline, shards, project.results / NAME / "predictions.h5", seed)
        best_s, best = min(course, key=lambda epoch: epoch[1])
        ratios = [best_s / seconds if error <= best else 0.0 for seconds, error in ladder]
        firsts.append(next(filter(None, ratios), 0.0))
        wholes.append(ratios[-1])
        report(f"seed {seed}, plain", f"{best:.4f} after {best_s:.0f} s of {course[-1][0]:.0f}")
        for share, (seconds, error), ratio in zip(SHARES, ladder, ratios, strict=True):
            report(f"  ours, {share:.3g} of it", f"{error:.4f} in {seconds:.1f} s: {ratio:.1f}×")
    report("median, to the end of our whole recipe", f"{statistics.median(wholes):.1f}×")
    median = statistics.median(firsts)
    return report("median, to our first match", f"{median:.1f}×", f"{TARGET}×", median >= TARGET)


def main():
    scans = picked((real_scans.star, real_scans.run_1084), __doc__)
    met = [compare(scan(scratch)) for scan, scratch in scans]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
