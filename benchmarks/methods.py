"""Images one scan in each way, and scores the images against its true phase."""

import json
import time
from dataclasses import dataclass
from functools import cached_property

import h5py
import numpy as np
import tifffile
import torch
from scipy import ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames, magnitudes_of
from longhaul.models.ptychonn.stitching import Picture
from tests.microscope import dataset

# Long steps suit a bright scan, and short ones a dim scan. Each is tried until one is worse.
STEPS = (pie.Steps(momentum=0.7), pie.Steps(image=0.3), pie.Steps(image=0.05))
# Blurring helps a noisy image. The best of these Gaussian widths counts.
BLURS_PX = (0, 1, 2, 3.5)
# A run is given up once it has stayed this far below its best for this many passes.
FALLEN, FALLEN_PASSES = 0.003, 3
ANY_MISFIT = 99


@dataclass(frozen=True)
class Scan:
    frames: np.ndarray  # centred
    positions: np.ndarray
    probe: np.ndarray  # (modes, rows, columns)
    truth: np.ndarray  # the phase, with NaN where it is not scored
    canvas: Canvas  # the truth's
    is_shifted: bool = False  # whether the model takes frames with the beam in the corners

    @property
    def raw_frames(self):
        return np.fft.ifftshift(self.frames, (1, 2)) if self.is_shifted else self.frames

    @cached_property
    def magnitudes(self):
        return Frames.held(magnitudes_of(self.frames, None), torch.device("cpu"))

    def correlation(self, phase, canvas):
        """Of the phases, each less its plane, which the frames do not determine."""
        phase = self.canvas.take(phase, canvas, np.nan)
        scored = np.isfinite(phase) & np.isfinite(self.truth)
        pair = np.column_stack([phase[scored], self.truth[scored]]).astype(float)
        plane = np.column_stack([np.argwhere(scored), np.ones(len(pair))])
        pair -= plane @ np.linalg.solve(plane.T @ plane, plane.T @ pair)
        return float(np.corrcoef(pair.T)[0, 1])


@dataclass(frozen=True)
class Inferred:
    """What `infer_…` gives for a new scan, with the default settings."""

    network: Picture
    phase: np.ndarray  # from phase.tif
    canvas: Canvas
    metrics: dict
    seconds: float

    @classmethod
    def of(cls, project, experiment, scan):
        """`project` is a `Planned`. An image that would be rejected is accepted, to be scored."""
        name = f"new{len(list(project.folder.glob('new*.npz')))}"
        arrays = {"frames": scan.raw_frames, "positions": scan.positions}
        over = {f"datasets.{name}": dataset(project.folder / f"{name}.npz", arrays)}
        over[f"experiments.{experiment}.infer"] = {"datasets": [name], "max_misfit": ANY_MISFIT}
        plan = project.plan(over)
        tasks, began = plan.experiments[experiment], time.perf_counter()
        project._run(plan, plan.publisher.publish(tasks.results, *[[tasks.infer(name)]] * 2))
        seconds, folder = (
            time.perf_counter() - began,
            project.folder / "results" / experiment / name,
        )
        with h5py.File(folder / "predictions.h5") as file:
            network = Picture(file["stitched/amplitude"][:], file["stitched/phase"][:])
            canvas = Canvas(tuple(file.attrs["origin_px"]), network.phase.shape)
        metrics = json.loads((folder / "metrics.json").read_text())
        return cls(network, tifffile.imread(folder / "phase.tif"), canvas, metrics, seconds)


def iterated(scan, inferred, steps, *, from_network):
    """Yields the seconds so far and the correlation after each pass. Scoring is off the clock.

    Every frame is used, with the probe and the positions known. The pixels that are scored are
    those of the network's image.
    """
    start = pie.Estimate.clear(scan.positions, scan.probe)
    if from_network:
        start = start.with_object(inferred.network.image, inferred.canvas)
    solver = pie.Solver(start.with_counts(scan.frames.sum((1, 2)).mean()), scan.magnitudes)
    seconds, known = 0.0, inferred.network.known
    while True:
        began = time.perf_counter()
        solver.run_pass(steps, 0)
        seconds += time.perf_counter() - began
        image = inferred.canvas.take(solver.estimate().image, start.canvas)
        # Unwrapping would add false turns to a noisy image, and these samples need none.
        phase, best = np.angle(image / image[known].mean()), -1.0
        for px in BLURS_PX:
            blurred = np.where(known, ndimage.gaussian_filter(phase, px), np.nan)
            if (correlation := scan.correlation(blurred, inferred.canvas)) < best:
                break
            best = correlation
        yield seconds, best


def best_iterated(scan, inferred, *, from_network, seconds=np.inf, passes=np.inf):
    """The best correlation within those limits, over step sizes and passes, chosen by the truth."""
    best = -1.0
    for steps in STEPS:
        course = []
        for spent, correlation in iterated(scan, inferred, steps, from_network=from_network):
            course.append(correlation)
            has_fallen = max(course[-FALLEN_PASSES:]) < max(course) - FALLEN
            if spent >= seconds or len(course) >= passes or has_fallen:
                break
        if max(course) < best:
            break
        best = max(course)
    return best


def compared(scan, inferred, **limits):
    """The correlation of each method, and of the default."""
    return {
        "network": scan.correlation(inferred.network.phase, inferred.canvas),
        "network, then iteration": best_iterated(scan, inferred, from_network=True, **limits),
        "iteration alone": best_iterated(scan, inferred, from_network=False, **limits),
        "default": scan.correlation(inferred.phase, inferred.canvas),
    }
