"""AutoPhaseNN inference: from a network and diffraction volumes to crystals, scores and a
figure."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.calibrated import Calibrated
from longhaul.models.autophasenn.centring import BINNING, BLANK_FRAMES, MISSING_PIXELS
from longhaul.models.autophasenn.lattice import Lattice
from longhaul.models.autophasenn.network import AutoPhaseNN
from longhaul.models.autophasenn.recipes import centred, magnitude_of
from longhaul.models.autophasenn.scoring import ERRORS, aligned, iterations_to_converge
from longhaul.models.autophasenn.settings import MAX_MISFIT, CrystalInference, Refinement
from longhaul.models.autophasenn.solving import CRYSTAL, Solver
from longhaul.models.request import FIGURE, METRICS, PREDICTIONS, REJECTED, Request
from longhaul.models.resumable_batches import Computed
from longhaul.report.slices import Row, draw_slices
from longhaul.store.versions import stamp

log = logging.getLogger(__name__)

VERSION = 1
NETWORK, REFINED, RANDOM_START = "network", "refined", "random_start"
PEAK_TOLERANCE = 1 / 16  # of the volume's side
OVERHANG_TOLERANCE = 0.05

# A solution's name → a score's name → its value for each volume.
Scores = Mapping[str, Mapping[str, NDArray[Any]]]


def infer(request: Request[CrystalInference]) -> list[Path]:
    """Writes the results into the request's folder, and returns their paths."""
    assert isinstance(request.network, AutoPhaseNN)
    split, samples = request.to_score[0]
    solver = Solver(request, request.network, samples)
    solutions = {NETWORK: solver.predicted()}
    refine = request.settings.refine or (Refinement() if solver.is_measured else None)
    if refine and refine.volumes != 0:
        solutions[REFINED] = solver.refined(refine, solutions[NETWORK])
        if refine.random_start:
            solutions[RANDOM_START] = solver.refined(refine, None)
    scores = {name: _scores(solution) for name, solution in solutions.items()}
    final = REFINED if REFINED in solutions else NETWORK
    if solver.is_measured:
        _require_fit(solver, solutions, scores, final)
    has_constant = len(samples) > 1 and scores[NETWORK]["valid_share"].min() == 1
    constant, scaled = solver.constant_chi2() if has_constant else (None, None)

    names = (PREDICTIONS, METRICS, FIGURE)
    predictions, metrics_file, figure = paths = [request.folder / name for name in names]
    centring = {}
    if BINNING in samples.fields:
        centring = samples.read(slice(None), [BINNING, BLANK_FRAMES, MISSING_PIXELS])
    with request.hdf5(predictions) as file:
        file.attrs.update(stamp("crystal-predictions", VERSION))
        file.update({"index": samples.indices} | centring)
        for name, solution in solutions.items():
            group = file if name == NETWORK else file.create_group(name)
            _copy(solution, group)
            if name == final and _has_lattice(solver):
                paths += _calibrate(solver, solution, group)

    # Draw the volume with the network's median χ², among those that have every solution.
    count = min(map(len, solutions.values()))
    row = int(np.argsort(scores[NETWORK]["chi2"][:count], kind="stable")[count // 2])
    warnings = request.warned(_warnings(solver, split, scores))
    metrics: dict[str, Any] = _means(scores[NETWORK]) | {
        "constant_chi2": constant,
        "scaled_constant_chi2": scaled,
    }
    metrics |= {name: _means(scores[name]) for name in scores if name != NETWORK}
    if RANDOM_START in scores:
        curves = (scores[name]["chi2_by_iteration"][:count] for name in (REFINED, RANDOM_START))
        metrics["iterations"] = iterations_to_converge(*curves)
    if solver.is_measured:
        metrics["misfit"] = float(scores[final]["misfit"].max())
        differences = scores[final].get("difference", np.full(1, np.nan))
        metrics["difference"] = None if np.isnan(differences).any() else float(differences.max())
    if centring:
        metrics |= {name: int(centring[name].sum()) for name in (BLANK_FRAMES, MISSING_PIXELS)}
        shown = {"index": int(samples.indices[row]), BINNING: centring[BINNING][row].tolist()}
        calibrated = _calibrated(solver, solutions[final], row)
        metrics["crystal"] = shown | (calibrated.metrics if calibrated else {})
    metrics |= {"split": split, "warnings": warnings}
    durable.write_json(metrics_file, metrics | stamp("crystal-metrics", VERSION), request.guard)
    log.info("Mean χ² %.4f, over %d volumes (%s).", metrics["chi2"], metrics["volumes"], split)

    with durable.replacing(figure, request.guard) as aside:
        note = f": the median of {count}, by the network's χ²" * (count > 1)
        _draw(aside, solver, solutions, scores, row, note)
    return paths


def _scores(solution: Computed) -> dict[str, NDArray[Any]]:
    """Returns all of a solution's arrays except the crystals."""
    pieces = [{n: v for n, v in piece.items() if n != CRYSTAL} for _, piece in solution.pieces()]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _require_fit(
    solver: Solver, solutions: Mapping[str, Computed], scores: Scores, final: str
) -> None:
    request, settings = solver.request, solver.request.settings
    key, values = "max_misfit", np.nan_to_num(scores[final]["misfit"], nan=np.inf)
    problem = "does not fit its magnitudes: its misfit"
    if values.max() <= settings.max_misfit and "difference" in scores[final]:
        # Skip crystals that pass only under a raised limit: no two solutions of those will agree.
        fits = values <= MAX_MISFIT
        key, values = "max_difference", np.nan_to_num(scores[final]["difference"]) * fits
        problem = "fits its magnitudes, but no other start found it again: their least difference"
    limit, worst = getattr(settings, key), int(values.argmax())
    if values[worst] <= limit:
        return
    picture = request.folder / REJECTED
    with durable.replacing(picture, request.guard) as aside:
        _draw(aside, solver, solutions, scores, worst, ": rejected")
    causes = _problems(solver, {name: each[worst] for name, each in scores[NETWORK].items()})
    if final == NETWORK:
        causes.append("it was not refined (set infer.refine: true)")
    causes += [
        "too few photons, or a background",
        "frames out of order, or a crystal that moved",
        "a second crystal in the beam, or too little coherence",
        "unmasked bad pixels (add a flat_field step)",
        "strain that takes a longer search (raise infer.refine.starts, or lower its threshold)",
    ]
    others = f" So do {more} more samples." if (more := int((values > limit).sum()) - 1) else ""
    raise LonghaulError(
        f"datasets.{request.dataset}: the crystal of sample {solver.volumes.indices[worst]} "
        f"{problem} of {values[worst]:.3g} exceeds {limit:g}.{others} Likely causes: "
        f"{'; '.join(causes)}. Look at {picture}. To accept it, raise "
        f"experiments.{request.experiment}.infer.{key}."
    )


def _problems(solver: Solver, scores: Mapping[str, Any]) -> list[str]:
    """Returns the problems that one volume's scores indicate."""
    found = []
    if scores["peak_offset_px"] > PEAK_TOLERANCE * solver.network.settings.size:
        found.append("the Bragg peak is far from the middle (a centre step moves it there)")
    if scores["overhang"] > OVERHANG_TOLERANCE:
        found.append(
            "the crystal seems wider than half the box (a fringe must span two voxels: measure "
            "in finer steps, lower the centre step's bin, or upsample a complex volume)"
        )
    return found


def _has_lattice(solver: Solver) -> bool:
    return solver.is_measured and bool(solver.request.origin.geometry.rocking_step_deg)


def _calibrated(solver: Solver, solution: Computed, row: int) -> Calibrated | None:
    if not _has_lattice(solver):
        return None
    volumes, shape = solver.volumes, (solver.network.settings.size,) * 3
    bins = volumes.read([row], [BINNING])[BINNING][0] if BINNING in volumes.fields else np.ones(3)
    lattice = Lattice.of(solver.request.origin.geometry, bins, shape)
    return Calibrated(solution.read(slice(row, row + 1))[CRYSTAL][0], lattice)


def _calibrate(solver: Solver, solution: Computed, group: h5py.Group) -> Sequence[Path]:
    """Stores each crystal's displacement and strain, and returns its file for ParaView."""
    request, paths = solver.request, []
    for rows, _ in solution.pieces():
        for row in range(rows.start, rows.stop):
            calibrated = _calibrated(solver, solution, row)
            assert calibrated
            for name, values in calibrated.arrays.items():
                shape = (len(solution), *values.shape)
                group.require_dataset(name, shape, values.dtype)[row] = values
            number = f"_{solver.volumes.indices[row]}" * (len(solver.volumes) > 1)
            paths.append(request.folder / f"crystal{number}.vts")
            calibrated.write(paths[-1], request.guard)
    return paths


def _copy(solution: Computed, group: h5py.Group) -> None:
    for rows, piece in solution.pieces():
        arrays = {name: values for name, values in piece.items() if name != CRYSTAL}
        amplitude = np.abs(piece[CRYSTAL])
        # Values outside the support may be -0, whose angle is π.
        phase = np.where(amplitude > 0, np.angle(piece[CRYSTAL]), 0)
        arrays |= {"amplitude": amplitude, "phase": phase}
        for name, values in arrays.items():
            shape = (len(solution), *values.shape[1:])
            group.require_dataset(name, shape, values.dtype)[rows] = values


def _means(scores: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    means = {name: float(scores[name].mean()) for name in ("chi2", *ERRORS) if name in scores}
    return {"volumes": len(scores["chi2"])} | means


def _warnings(solver: Solver, split: str, scores: Scores) -> list[str]:
    found, network = [], scores[NETWORK]
    if split in ("val", "train"):
        found.append(f"it has no test split, so the scores are on {split}, and flatter the model")
    rows = (
        {name: each[row] for name, each in network.items()} for row in range(len(solver.volumes))
    )
    counts = Counter(symptom for row in rows for symptom in _problems(solver, row))
    return found + [
        f"in {n} of {len(solver.volumes)} volumes {symptom}" for symptom, n in counts.items()
    ]


def _draw(
    path: Path,
    solver: Solver,
    solutions: Mapping[str, Computed],
    scores: Scores,
    row: int,
    note: str,
) -> None:
    one = slice(row, row + 1)
    (measured,), valid = solver.magnitudes(one), solver.valid(one)
    truth = None if solver.is_measured else solver.truths(one)[0]
    crystals = {
        name: solutions[name].read(one)[CRYSTAL][0]
        for name in (NETWORK, REFINED)
        if name in solutions
    }
    box = crystals[NETWORK].shape
    guide = centred([*crystals.values()][-1], measured.shape, "mass") if truth is None else truth
    guide = guide * np.exp(-1j * np.angle(guide.sum()))
    stacks = (torch.from_numpy(np.stack(each)) for each in ([*crystals.values()], [guide]))
    moved = dict(zip(crystals, aligned(*stacks).numpy(), strict=True))
    rows = {
        f"{name.capitalize()}\nχ² {scores[name]['chi2'][row]:.2g}": Row(
            centred(moved[name], box), magnitude_of(crystal, measured.shape)
        )
        for name, crystal in crystals.items()
    }
    if truth is None:
        shown = measured if valid is None else np.where(valid[0], measured, np.nan)
        rows["Measured"] = Row(None, shown)
    else:
        rows["Truth"] = Row(centred(guide, box), measured)
    labels = {REFINED: "from the prediction", RANDOM_START: "from a random start"}
    curves = {labels[name]: scores[name]["chi2_by_iteration"] for name in labels if name in scores}
    calibrated = _calibrated(solver, solutions[[*crystals][-1]], row)
    sections = calibrated.sections() if calibrated else []
    draw_slices(path, rows, sections, curves, f"Sample {solver.volumes.indices[row]}{note}")
