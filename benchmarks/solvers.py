"""The labels of the whole measured star: ours against cdtools', and from scans that are spoiled."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import report, seconds_of
from benchmarks.real_scans import measured_star
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import aligned
from longhaul.models.ptychonn.diffraction import Frames, magnitudes_of
from tests.microscope import agreement, reconstructed

PASSES = 40


def ours(scan, passes):
    """The solver's passes alone, with no trials."""
    frames = Frames.held(magnitudes_of(scan["frames"], None), torch.device("cpu"))
    start = pie.Estimate.clear(scan["positions"], scan["probe"][np.newaxis])
    solver = pie.Solver(start.with_counts(scan["frames"].sum((1, 2)).mean()), frames)
    return [solver.run_pass(pie.scheduled(number, passes), 0) for number in range(passes)]


def labels(name, scan, **step):
    """The whole stage, on one thread."""
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        step = {"passes": PASSES} | step
        seconds = seconds_of(lambda: found.extend(reconstructed(Path(scratch), scan, **step)))
    report(name, f"{seconds:.0f} s, misfit {found[1]['misfit']:.3f}, error {found[1]['error']:.4f}")
    return found[0]


def compared(found, clean):
    """The phase correlation, and the share of the contrast that is kept."""
    region = clean.canvas.covered(clean.positions, (32, 32))
    image = aligned(clean.canvas.take(found.image, found.canvas), clean.image, region)[region]
    truth = clean.image[region]
    return np.corrcoef(np.angle(image), np.angle(truth))[0, 1], agreement(np.angle(image), truth)[1]


def main():
    star = measured_star()
    rate = PASSES * len(star["frames"]) / seconds_of(lambda: ours(star, PASSES))
    report(f"frame updates a second, on {torch.get_num_threads()} threads", f"{rate:,.0f}")
    clean, gap = labels("as measured", star), np.tile(abs(np.arange(128) - 45) < 2, (128, 1))
    astray = star["positions"] + np.random.default_rng(0).normal(0, 2, star["positions"].shape)
    # The scan, the step's settings, and the least correlation and contrast.
    trials = {
        "by cdtools": (star, {"engine": "cdtools"}, (0.95, 0)),
        "with no probe": (star, {"probe": None}, (0.9, 0)),
        "with a gap of 3 px": (star | {"mask": gap}, {}, (0.9, 0.97)),
        "with errors of 2 px": (star | {"positions": astray}, {}, (0.9, 0.95)),
    }
    met = []
    for name, (scan, step, least) in trials.items():
        figures = compared(labels(name, scan, **step), clean)
        text = "correlation {:.3f}, contrast {:.3f}".format(*figures)
        met.append(report("  against those", text, least, all(np.greater_equal(figures, least))))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
