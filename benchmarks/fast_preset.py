"""The Siemens star from a fresh store: the time outside the stages, and then its model's speed."""

import bz2
import io
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from benchmarks import real_scans
from benchmarks.measuring import report, seconds_of
from benchmarks.real_scans import NAME
from benchmarks.solvers import ours
from longhaul import registry
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.stitching import Stitcher
from longhaul.trained import load_model

OUTSIDE_S, RATE_TARGET, RATIO_TARGET = 15, 2000, 30
ROUNDS = 3
COPIES = 60
TIME_IMPORTS = (
    "import sys, time, longhaul.stages.serving; from longhaul.importing import import_module\n"
    "began = time.perf_counter(); list(map(import_module, sys.argv[1:]))\n"
    "print(time.perf_counter() - began)"
)
LATER_IMPORTS = {"train": ["network"], "infer": ["network", "inference"]}


def imports_s(stage):
    later = [f"longhaul.models.ptychonn.{name}" for name in LATER_IMPORTS.get(stage, ())]
    later += ["longhaul.models.ptychonn.reconstruct"] if stage == "reconstruct" else []
    command = [sys.executable, "-c", TIME_IMPORTS, registry.stage(stage).run.split(":")[0], *later]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def outside(project):
    """All moments in which no stage is at work. A stage that is importing libraries is not."""
    whole_s, spans = seconds_of(lambda: project.run(f"infer_{NAME}")), []
    for receipt in project.receipts():
        start = datetime.fromisoformat(receipt["run"]["started"]).timestamp()
        spans.append((start + imports_s(receipt["stage"]), start + receipt["run"]["seconds"]))
    working_s = reached = 0.0
    for start, end in sorted(spans):
        working_s += max(end - max(start, reached), 0)
        reached = max(reached, end)
    outside_s = whole_s - working_s
    found = f"{outside_s:.1f} s of {whole_s:.1f}"
    return report("outside the stages", found, f"{OUTSIDE_S} s", outside_s < OUTSIDE_S)


def in_a_script(model, frames, positions, probe):
    """Raw frames in memory to the stitched image, by the network and by iteration."""

    def by_network():
        amplitude, phase = model.predict(frames)
        stitcher = Stitcher(Canvas.around(positions, phase.shape[1:]), phase.shape[1:])
        stitcher.add(amplitude, phase, positions)
        return stitcher.averaged()

    def by_iteration(passes):
        centred = np.fft.fftshift(frames, (1, 2))
        return ours({"frames": centred, "positions": positions, "probe": probe}, passes)

    by_network()
    ways = (by_network, lambda: by_iteration(40), lambda: by_iteration(5))
    rounds = [[seconds_of(way) for way in ways] for _ in range(ROUNDS)]
    network_s, long_s, short_s = map(statistics.median, zip(*rounds, strict=True))
    rate, ratio = len(frames) / network_s, long_s / network_s
    report("against 5 passes", f"{short_s:.2f} s, {short_s / network_s:.1f}×")
    return [
        report("against 40", f"{long_s:.1f} s, {ratio:.0f}×", RATIO_TARGET, ratio >= RATIO_TARGET),
        report(
            f"frames a second, on {torch.get_num_threads()} threads",
            f"{rate:,.0f}",
            RATE_TARGET,
            rate >= RATE_TARGET,
        ),
    ]


def as_a_further_scan(project, frames, positions):
    """The whole command but the refinement, on the scan many times over."""
    scan = {"data": np.tile(frames, (COPIES, 1, 1)), "scan": np.tile(positions, (COPIES, 1))}
    np.savez(project.folder / "long.npz", **scan)
    over = {"datasets.long.files.scan.path": "long.npz"}
    over[f"experiments.{NAME}.infer.datasets"] = ["long"]
    over[f"experiments.{NAME}.infer.refine"] = False
    project.run(f"infer_{NAME}", over={f"experiments.{NAME}.infer.refine": False})
    seconds, count = seconds_of(lambda: project.run(f"infer_{NAME}", over=over)), len(scan["data"])
    stages = {r["stage"]: r["run"]["seconds"] for r in project.receipts() if "long" in r["name"]}
    report(f"snakemake on {count:,} frames", f"{count / seconds:,.0f} a second; seconds: {stages}")


def main():
    with np.load(io.BytesIO(bz2.decompress(real_scans.STAR.read_bytes()))) as scan:
        frames, positions, probe = (scan[name].squeeze() for name in ("data", "scan", "probe"))
    with tempfile.TemporaryDirectory() as scratch:
        project = real_scans.star(Path(scratch))
        met = [outside(project)]
        model = load_model(project.results / NAME / "model.pt")
        met += in_a_script(model, frames, positions.astype(float), probe)
        as_a_further_scan(project, frames, positions)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
