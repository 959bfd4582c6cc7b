"""Iterative reconstruction of the whole measured star: its speed, its peers, and spoiled scans."""

import statistics
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import solver_peers
from benchmarks.measuring import apart, picked, report
from benchmarks.real_scans import measured_star
from longhaul import cpus
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import aligned
from longhaul.models.ptychonn.diffraction import Frames, magnitudes_of
from longhaul.training.devices import open_device
from tests.microscope import agreement, reconstructed

PASSES, THREADS, REPEATS, TARGET = 40, 2, 3, 3.0
PLAIN_PASSES, PEER_PASSES, OWN_PASSES = 12, 20, (10, 20, 40, 60, 90)


def timed(work, *arguments, **options):
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def frames_of(scan):
    device = open_device("", "cpu", 0, THREADS)
    return Frames.held(magnitudes_of(scan["frames"], None), device)


def ours(scan, passes):
    """The solver's passes alone, with no trials. They correct the probe and the positions."""
    start = pie.Estimate.clear(scan["positions"], solver_peers.first_probe(scan))
    solver = pie.Solver(start, frames_of(scan))
    for number in range(passes):
        solver.run_pass(pie.scheduled(number, passes), 0)
    return solver.estimate()


def error_of(estimate, scan):
    """Σ(|Ψ| − √I)² / ΣI, by one forward model for all solvers."""
    batches = pie.Solver(estimate, frames_of(scan)).modelled(np.arange(len(scan["frames"])))
    misfit = sum(float((measured - modelled).square().sum()) for measured, modelled in batches)
    return misfit / scan["frames"].sum(dtype=float)


def rate():
    star, sides = measured_star(), ((solver_peers.plain, PLAIN_PASSES), (ours, PASSES))
    rates = [
        [passes * len(star["frames"]) / timed(solve, star, passes)[1] for solve, passes in sides]
        for _ in range(REPEATS)
    ]
    plain, own = map(statistics.median, zip(*rates, strict=True))
    report("plain rPIE, on one core", f"{plain:,.0f} frame updates a second")
    text = f"{own:,.0f}, or {own / plain:.1f}×"
    return report(f"ours, on {THREADS} cores", text, f"{TARGET:g}×", own >= TARGET * plain)


def peers():
    star, met = measured_star(), []

    @cache
    def own(passes):
        estimate, seconds = timed(ours, star, passes)
        return error_of(estimate, star), seconds

    solver_peers.import_ptychi()
    for peer in (solver_peers.cdtools, solver_peers.ptychi):
        peer(star | {name: star[name][:16] for name in ("frames", "positions")}, 1)  # its imports
        estimate, seconds = timed(peer, star, PEER_PASSES)
        error = error_of(estimate, star)
        report(f"{peer.__name__}, {PEER_PASSES} passes", f"error {error:.5f} in {seconds:.1f} s")
        passes = next((each for each in OWN_PASSES if own(each)[0] <= error), OWN_PASSES[-1])
        own_error, own_s = own(passes)
        text, is_met = (
            f"error {own_error:.5f} in {own_s:.1f} s",
            own_error <= error and own_s <= seconds,
        )
        met.append(report(f"  ours, {passes} passes", text, "no higher, no slower", is_met))
    return all(met)


def labels(name, scan, **step):
    """The whole stage, on one thread."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        found, facts = reconstructed(Path(scratch), scan, passes=PASSES, **step)
    seconds = time.process_time() - began
    report(name, f"{seconds:.0f} CPU s, misfit {facts['misfit']:.3f}, error {facts['error']:.4f}")
    return found


def compared(found, clean):
    """The phase correlation, and the share of the contrast that is kept."""
    region = clean.canvas.covered(clean.positions, (32, 32))
    image = aligned(clean.canvas.take(found.image, found.canvas), clean.image, region)[region]
    truth = clean.image[region]
    return np.corrcoef(np.angle(image), np.angle(truth))[0, 1], agreement(np.angle(image), truth)[1]


def spoiled():
    star = measured_star()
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
    cpus.limit_spinning()  # as a job does
    met = [apart(run) for run, _ in picked((rate, peers, spoiled), __doc__)]
    sys.exit(not all(met))
