"""The network, the network followed by iteration, and iteration alone: how soon each gives an image
of the same quality, and how good an image each gives at a lower dose or with less overlap.

Iteration gets the probe and the positions, and as long as the whole default inference took, for
each step size. The truth picks its best step size, pass and blur, which no user could do. The
default sees no truth, and on the simulated scans must come within MARGIN of the best.
"""

import json
import statistics
import sys
from dataclasses import replace
from itertools import islice

import h5py
import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import real_scans
from benchmarks.measuring import KEPT, picked, report, seconds_of
from benchmarks.methods import STEPS, Inferred, Scan, compared, iterated
from benchmarks.real_scans import NAME
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.rejection import MAX_MISFIT
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.ptychonn.stitching import Stitcher
from longhaul.trained import load_model
from tests.planned import Planned

MARGIN = 0.01
HIGH_CORRELATION, MAX_PASSES, ROUNDS = 0.99, 80, 3
PHOTONS, SIDE_PX, SEED = 1e6, 200, 2
RESULTS = KEPT / "quality"
TITLES = {"simulated": "Simulated, against the truth", "star": "Measured star, thinned"}
STYLES = {
    "network": {"color": "#0072b2", "marker": "s"},
    "iteration alone": {"color": "#d55e00", "marker": "^"},
    "network, then iteration": {"color": "#009e73", "marker": "o"},
}


def simulated_scan(folder, dose=1.0, step_px=10):
    grid = (round(SIDE_PX / step_px),) * 2
    settings = {"grid": grid, "step_px": step_px, "photons": dose * PHOTONS, "seed": SEED}
    (folder / "scan").mkdir(parents=True, exist_ok=True)
    paths = SimulatedScan(name="ptychography", **settings).write(folder / "scan", lambda: None)
    made = {path.stem: np.load(path) for path in paths}
    frames, truth = made["frames"].reshape(-1, *made["probe"].shape), np.angle(made["object"])
    # The simulation cuts its patches at whole pixels.
    positions = np.floor(made["positions"] + 0.5)
    return Scan(frames, positions, made["probe"][None], truth, Canvas((0, 0), truth.shape))


def simulated(folder):
    """The network trains on random objects, at every dose, and so has not seen the test pattern."""
    full = simulated_scan(folder)
    np.save(folder / "probe.npy", full.probe)
    synthesis = {"probe": {"file": "probe"}, "count": 12000, "defocus_px": [0, 0]}
    dataset = {"files": {"probe": {"path": str(folder / "probe.npy")}}}
    dataset["prepare"] = [{"synthesise": synthesis | {"photons": [PHOTONS / 1000, PHOTONS]}}]
    experiment = {"dataset": NAME, "model": {"name": "ptychonn", "design": "separable"}}
    experiment["train"] = {"epochs": 2, "batch_size": 32, "lr": 4e-3, "schedule": "one_cycle"}
    project = Planned(folder, {"datasets": {NAME: dataset}, "experiments": {NAME: experiment}})
    report("synthesis and training", f"{seconds_of(lambda: project.run('train', NAME)):.0f} s")
    dim = [simulated_scan(folder, dose) for dose in (1e-2, 1e-3, 1e-4)]
    sparse = [simulated_scan(folder, step_px=px) for px in (16, 24, 32)]
    gaps = study("simulated", project, full, dim, sparse, [simulated_scan(folder, 1e-2, 24)])
    return report("the default's worst gap", f"{min(gaps):+.3f}", -MARGIN, min(gaps) >= -MARGIN)


def star(folder):
    """The example's model, scored on the held-out region against the whole scan's reconstruction.

    That is no truth: it shares its errors with iteration on the same frames. So it has no target.
    """
    project = Planned(folder, real_scans.example(real_scans.STAR))
    report("labels and training", f"{seconds_of(lambda: project.run('train', NAME)):.0f} s")
    project.run("infer", NAME)
    with h5py.File(folder / "results" / NAME / "predictions.h5") as file:
        truth = np.where(file["stitched/held_out"][:], file["reference/phase"][:], np.nan)
        canvas = Canvas(tuple(file.attrs["origin_px"]), truth.shape)
    probe = Reconstruction.load(folder / "results" / f"{NAME}.labels" / FILE).probe
    measured, random = real_scans.measured_star(), np.random.default_rng(SEED)
    full = Scan(measured["frames"], measured["positions"], probe, truth, canvas, is_shifted=True)
    counts = full.frames.astype(int)
    dim = [
        replace(full, frames=random.binomial(counts, dose).astype("f4")) for dose in (1e-2, 1e-3)
    ]
    gaps = study("star", project, full, dim, [thinned(full, one_in) for one_in in (4, 8)])
    return report("the default's worst gap", f"{min(gaps):+.3f}")


def thinned(scan, one_in):
    """Keeps evenly spread positions: each is the farthest from those before it."""
    chosen, distances = [0], np.full(len(scan.positions), np.inf)
    while len(chosen) < len(scan.positions) / one_in:
        distances = np.minimum(
            distances, np.hypot(*(scan.positions - scan.positions[chosen[-1]]).T)
        )
        chosen.append(distances.argmax())
    return replace(scan, frames=scan.frames[chosen], positions=scan.positions[chosen])


def overlap(scan):
    """1 − step / width, where that width holds 90% of the probe's intensity."""
    intensity = np.sort((np.abs(scan.probe) ** 2).sum(0), axis=None)[::-1]
    width_px = 2 * np.sqrt(np.searchsorted(intensity.cumsum(), 0.9 * intensity.sum()) / np.pi)
    step_px = np.sqrt(np.ptp(scan.positions, axis=0).prod()) / (np.sqrt(len(scan.positions)) - 1)
    return float(1 - step_px / width_px)


def study(name, project, full, dim, sparse, others=()):
    """Saves the figure's points. Returns how far the default is above the best method, by scan."""
    points, gaps, model = [], [], load_model(project.folder / "results" / NAME / "model.pt")
    for scan in (full, *dim, *sparse, *others):
        inferred = Inferred.of(project, NAME, scan)
        if scan is full:
            time_to_quality(model, scan, inferred)
        found = compared(scan, inferred, seconds=inferred.seconds)
        gaps.append(found["default"] - max(found[method] for method in STYLES))
        misfits = inferred.metrics["misfit"]
        point = {"photons": float(scan.frames.sum((1, 2)).mean()), "overlap": overlap(scan)}
        point["rejected"] = min(misfits["network"], misfits["refined"]) > MAX_MISFIT
        points.append(point | found)
        shown = [f"{method} {value:.3f}" for method, value in found.items()]
        shown += [f"{misfits['passes']} passes in {inferred.seconds:.1f} s"]
        shown += ["rejected"] * point["rejected"]
        report(f"{point['photons']:,.0f} photons, overlap {point['overlap']:.0%}", "; ".join(shown))
    first, *rest = points
    series = {
        "photons": [first, *rest[: len(dim)]],
        "overlap": [first, *rest[len(dim) :][: len(sparse)]],
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(series))
    return gaps


def time_to_quality(model, scan, inferred):
    """From raw frames in memory to an image as good as the network's, and to a far better one."""
    raw, network = scan.raw_frames, scan.correlation(inferred.network.phase, inferred.canvas)

    def by_network():
        amplitude, phase = model.predict(raw)
        stitcher = Stitcher(inferred.canvas, phase.shape[1:])
        stitcher.add(amplitude, phase, scan.positions)
        return stitcher.averaged()

    def until(goal, from_network):
        course = iterated(scan, inferred, STEPS[0], from_network=from_network)
        for passes, (seconds, correlation) in enumerate(islice(course, MAX_PASSES), 1):
            if correlation >= goal:
                return seconds, passes
        return np.inf, MAX_PASSES

    by_network()
    goals = ((network, False), (HIGH_CORRELATION, False), (HIGH_CORRELATION, True))
    rounds = [(seconds_of(by_network), *(until(*goal) for goal in goals)) for _ in range(ROUNDS)]
    network_s, *others = map(statistics.median, zip(*rounds, strict=True))
    report(
        f"to {network:.3f}, the network", f"{network_s:.3f} s, {torch.get_num_threads()} threads"
    )
    for (goal, from_network), (seconds, passes) in zip(goals, others, strict=True):
        method = "network, then iteration" if from_network else "iteration alone"
        total_s = seconds + from_network * network_s
        report(f"to {goal:.3f}, {method}", f"{total_s:.3f} s, {passes} passes")


def draw(path):
    """A row for each study that has been run."""
    files = {name: file for name in TITLES if (file := RESULTS / f"{name}.json").exists()}
    figure = Figure(figsize=(9, 2.9 * len(files) + 0.5), layout="constrained")
    grid = figure.subplots(len(files), 2, squeeze=False)
    for panels, (name, file) in zip(grid, files.items(), strict=True):
        for panel, (axis, points) in zip(panels, json.loads(file.read_text()).items(), strict=True):
            places = np.array([point[axis] for point in points])
            for method, style in STYLES.items():
                panel.plot(places, [point[method] for point in points], label=method, **style)
            default = [point["default"] for point in points]
            panel.plot(places, default, "kx", markersize=9, label="longhaul's default")
            for point in filter(lambda point: point["rejected"], points):
                at, offset = (point[axis], point["default"]), {"textcoords": "offset points"}
                panel.annotate("rejected", at, (-8, -4), ha="right", fontsize=8, **offset)
            if axis == "photons":
                panel.set(xscale="log", xlabel="photons per frame", ylabel="phase correlation")
            else:
                panel.set(xlabel="overlap")
                panel.xaxis.set_major_formatter("{x:.0%}")
            panel.set_title(TITLES[name], fontsize=10)
            panel.invert_xaxis()
            panel.grid(alpha=0.3)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
    report("figure, for docs/images", path)


def main():
    met = [run(scratch) for run, scratch in picked((simulated, star), __doc__)]
    draw(RESULTS / "quality.png")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
