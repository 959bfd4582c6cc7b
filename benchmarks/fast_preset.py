"""The Siemens star from a fresh store: the time outside the stages, and then its model's speed."""

import bz2
import io
import json
import os
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from benchmarks import real_scans
from benchmarks.measuring import report, seconds_of
from benchmarks.real_scans import NAME
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.stitching import Stitcher
from longhaul.store.digests import SETTLED_AFTER_S
from longhaul.store.folders import folder_name
from longhaul.trained import load_model

OUTSIDE_S, RATE_TARGET, RATIO_TARGET = 6, 2000, 0.55
ROUNDS = 3
COPIES = 60
NOTING_IMPORTS = {"PYTHONPATH": str(Path(__file__).with_name("import_times"))}
UNREFINED = {f"experiments.{NAME}.infer.refine": False}


def outside(project):
    """All moments in which no stage is at work. A stage that is importing a module is not."""
    began = time.time()
    project.run(f"infer_{NAME}", env=NOTING_IMPORTS)
    moments = np.arange(began, time.time(), 0.001)
    notes = list(map(json.loads, (project.folder / "imports.jsonl").read_text().splitlines()))
    is_working = np.zeros(len(moments), bool)
    for receipt in project.receipts():
        start = datetime.fromisoformat(receipt["run"]["started"]).timestamp()
        is_at_work = (start <= moments) & (moments < start + receipt["run"]["seconds"])
        for task, *importing in notes:
            if task == folder_name(receipt["name"], receipt["key"]):
                is_at_work[slice(*moments.searchsorted(importing))] = False
        is_working |= is_at_work
    outside_s = (~is_working).sum() / 1000
    found = f"{outside_s:.1f} s of {len(moments) / 1000:.1f}"
    return report("outside the stages", found, f"{OUTSIDE_S} s", outside_s < OUTSIDE_S)


def in_a_script(model, frames, positions):
    """Frames a second, from raw frames in memory to the stitched image."""

    def stitched():
        amplitude, phase = model.predict(frames)
        stitcher = Stitcher(Canvas.around(positions, phase.shape[1:]), phase.shape[1:])
        stitcher.add(amplitude, phase, positions)
        return stitcher.averaged()

    stitched()
    return len(frames) / statistics.median(seconds_of(stitched) for _ in range(5))


def as_a_further_scan(project, frames, positions, number):
    """Frames a second of the whole command, on a new file with the scan many times over."""
    scan = {"data": np.tile(frames, (COPIES, 1, 1)), "scan": np.tile(positions, (COPIES, 1))}
    np.savez(project.folder / "long.npz", **scan, number=number)
    count = len(scan.pop("data"))
    # Otherwise the command would share the disk with the writing of its own input.
    os.sync()
    time.sleep(SETTLED_AFTER_S)
    over = {f"datasets.long{number}.files.scan.path": "long.npz"} | UNREFINED
    over[f"experiments.{NAME}.infer.datasets"] = [f"long{number}"]
    rate = count / seconds_of(lambda: project.run(f"infer_{NAME}", over=over))
    assert project.metrics(f"{NAME}/long{number}")["frames"] == count
    return rate


def inference(project, rounds=ROUNDS):
    with np.load(io.BytesIO(bz2.decompress(real_scans.STAR.read_bytes()))) as scan:
        frames, positions = (scan[name].squeeze() for name in ("data", "scan"))
    project.run(f"infer_{NAME}", over=UNREFINED)
    model = load_model(project.results / NAME / "model.pt")
    rates = [
        (
            in_a_script(model, frames, positions.astype(float)),
            as_a_further_scan(project, frames, positions, number),
        )
        for number in range(rounds)
    ]
    script, command = map(statistics.median, zip(*rates, strict=True))
    title, ratio = (
        f"frames a second in a script, on {torch.get_num_threads()} threads",
        command / script,
    )
    return [
        report(title, f"{script:,.0f}", RATE_TARGET, script >= RATE_TARGET),
        report(
            f"snakemake on {COPIES * len(frames):,} frames",
            f"{command:,.0f} a second, {ratio:.2f}×",
            f"{RATIO_TARGET}×",
            ratio >= RATIO_TARGET,
        ),
    ]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        project = real_scans.star(Path(scratch))
        return all([outside(project), *inference(project)])


if __name__ == "__main__":
    sys.exit(not main())
