"""PtychoNN inference: from a trained network and a scan to predictions, metrics and images."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.angles import Mask
from longhaul.models.ptychonn.canvas import Size
from longhaul.models.ptychonn.checking import Check
from longhaul.models.ptychonn.domain_shift import measure_shift
from longhaul.models.ptychonn.leakage import seen_in_training
from longhaul.models.ptychonn.measured import check_of
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    Orientation,
    format_orientation,
    oriented,
)
from longhaul.models.ptychonn.prediction import (
    NOTED,
    OUTPUTS,
    Layout,
    predict,
    stitched_labels,
    stitched_predictions,
)
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.rejection import MAX_MISFIT, rejection_reason
from longhaul.models.ptychonn.scoring import (
    reference_picture,
    resolutions,
    scores,
    with_constant_of,
)
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.steps import RECONSTRUCTION, REFERENCE
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.request import (
    FIGURE,
    METRICS,
    NOTHING_HELD_OUT,
    PREDICTIONS,
    REJECTED,
    Request,
)
from longhaul.models.resumable_batches import Arrays, Computed
from longhaul.prepare.in_place import InPlaceDataset
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import BLANK, FRAMES, LABELS, MISSING_COUNT, POSITIONS
from longhaul.prepare.screening import warn_of_missing_data
from longhaul.prepare.step import describe
from longhaul.report.figure import draw_comparison
from longhaul.report.tiff import write_tiff
from longhaul.store.versions import stamp

log = logging.getLogger(__name__)

VERSION = 2


def infer(request: Request[ScanInference]) -> list[Path]:
    """Writes the results into the request's folder, and returns their paths."""
    labels, whole = (_reconstruction(request, role) for role in (RECONSTRUCTION, REFERENCE))
    orientation, size = _orientation(request, whole), _stitch_size(request)
    shift = measure_shift(request)
    predicted = predict(request, shift.gain)
    layout, left_out = _layout(request, predicted.whole(NOTED), orientation, size)
    reference_name, reference = _reference(request, labels, whole, layout)
    check = check_of(request, stitched_predictions(request, predicted, layout), layout)
    found = check.picture
    pixel_size_m = request.origin.assuming(request.trained_on).pixel_size_m
    if problem := rejection_reason(check, is_new=request.splits is None):
        raise _rejection(request, check, problem, shift.warnings, pixel_size_m)

    window = check.frames.shape
    region = layout.under(layout.held_out)
    if request.splits is not None:
        region &= ~seen_in_training(layout.canvas, request.splits, labels, window)
    warnings, metrics = [*shift.warnings, *_axes_warnings(orientation)], dict[str, Any]()
    refined = check.refinement.picture if check.refinement else None
    if reference:
        reference = with_constant_of(found, reference, ~region if request.splits else region)
        metrics = scores(found, reference, region)
        if request.splits is not None:
            metrics["far_from_training"] = {"beyond_px": window[0] // 2} | metrics
        metrics |= resolutions(found, reference, region, pixel_size_m)
        if refined:
            metrics["refined"] = scores(refined, reference, region)
            metrics["refined"] |= resolutions(refined, reference, region, pixel_size_m)
        if layout.held_out.any() and not region.any():
            warnings.append(NOTHING_HELD_OUT)
    metrics |= left_out | {
        "image": "refined" if check.kept else "network",
        "misfit": {
            "network": check.misfit,
            "refined": check.refinement and check.refinement.misfit,
            "passes": check.refinement.passes if check.refinement else 0,
            "frames": check.validation_frames,
        },
        "reference": reference_name,
        "frames": len(layout.positions),
        "held_out_frames": int(layout.held_out.sum()),
        "flux_ratio": shift.flux_ratio,
        "pixel_size_m": pixel_size_m,
        "warnings": request.warned(warnings),
    }

    names = (PREDICTIONS, METRICS, FIGURE, "amplitude.tif", "phase.tif")
    predictions, metrics_file, figure, *tiffs = paths = [request.folder / name for name in names]
    pictures = {"stitched": found, "refined": refined, "reference": reference}
    durable.write_json(metrics_file, metrics | stamp("metrics", VERSION), request.guard)
    columns = _columns(check, with_refined=bool(check.kept))
    if reference and reference_name:
        columns[reference_name.capitalize()] = vars(reference)
    caption = _caption(metrics)
    log.info("%s", caption or "Nothing to score against: no labels, or no held-out pixels.")
    log.info(
        "The %s picture is kept, with a misfit of %.3f.",
        metrics["image"],
        (check.kept or check).misfit,
    )
    with ThreadPoolExecutor(1) as writer:
        stored = writer.submit(
            _store, request, predictions, predicted, layout, region, pictures, pixel_size_m
        )
        outline = region if request.splits is not None else None
        draw_comparison(drawn := io.BytesIO(), columns, caption, outline, pixel_size_m)
    stored.result()
    with durable.replacing(figure, request.guard) as aside:
        aside.write_bytes(drawn.getbuffer())
    best = check.kept.picture if check.kept else found
    for path, image in zip(tiffs, (best.amplitude, best.phase), strict=True):
        with durable.replacing(path, request.guard) as aside:
            write_tiff(aside, image, pixel_size_m)
    return paths


def _reconstruction(request: Request[ScanInference], role: str) -> Reconstruction | None:
    return Reconstruction.load(request.tasks[role] / FILE) if role in request.tasks else None


def _orientation(request: Request[ScanInference], whole: Reconstruction | None) -> Orientation:
    """Returns the image's orientation relative to the stated axes."""
    if request.splits is not None or request.origin.orientation:
        return request.origin.orientation or AS_STATED
    return whole.orientation if whole else inherited_orientation(request.origin, request.trained_on)


def inherited_orientation(origin: Origin, trained_on: Origin) -> Orientation:
    """A new scan with the same `axes` as the training scan has that scan's orientation."""
    return (trained_on.orientation if origin.axes == trained_on.axes else None) or AS_STATED


def _axes_warnings(orientation: Orientation) -> list[str]:
    axes = format_orientation(orientation)
    warning = f"its positions are taken as {axes}, the only orientation that fits the frames"
    return [warning] * (orientation != AS_STATED)


def _layout(
    request: Request[ScanInference], known: Arrays, orientation: Orientation, size: Size
) -> tuple[Layout, dict[str, int]]:
    """Returns the layout, and counts of missing data.

    The test split, or a whole new scan, is held out.
    """
    count = request.origin.measured
    lit = ~known.get(BLANK, np.zeros(count, bool))
    if not lit.any():
        raise LonghaulError(
            f"datasets.{request.dataset} has only blank frames. Check its field frames."
        )
    held_out = np.full(count, request.splits is None)
    if request.splits and "test" in request.splits:
        held_out[request.splits["test"].indices] = True
    # If preparation cut labels, it has already corrected the positions.
    positions = oriented(known[POSITIONS], AS_STATED if request.origin.orientation else orientation)
    missing = known.get(MISSING_COUNT, np.zeros(count))[lit].sum(dtype=np.int64)
    if isinstance(request.samples, InPlaceDataset):  # Otherwise `prepare` has said so.
        warn_of_missing_data(request.dataset, int((~lit).sum()), int(missing))
    left_out = {"missing_pixels": int(missing), "blank_frames": int((~lit).sum())}
    return Layout(positions, lit, held_out & lit, size), left_out


def _stitch_size(request: Request[ScanInference]) -> Size:
    frame = request.samples.fields[FRAMES].shape
    trained = tuple(request.network.get_buffer("root_mean").shape)
    if frame != trained:
        raise LonghaulError(
            f"datasets.{request.dataset} gives frames of {describe(frame)}, but the model of "
            f"experiments.{request.experiment} takes {describe(trained)}. Give the dataset "
            "prepare steps that end at that size."
        )
    stitch_px = request.settings.stitch_px
    return (stitch_px, stitch_px) if stitch_px else tuple(n // 2 for n in frame)


def _reference(
    request: Request[ScanInference],
    labels: Reconstruction | None,
    whole: Reconstruction | None,
    layout: Layout,
) -> tuple[str, Picture] | tuple[None, None]:
    if whole:
        picture = reference_picture(whole, labels, layout.canvas, layout.size)
        return "iterative reconstruction", picture
    if LABELS in request.samples.fields:
        return "labels", stitched_labels(request, layout)
    return None, None


def _store(
    request: Request[ScanInference],
    path: Path,
    predicted: Computed,
    layout: Layout,
    region: Mask,
    pictures: dict[str, Picture | None],
    pixel_size_m: float | None,
) -> None:
    with request.hdf5(path) as file:
        for rows, piece in predicted.pieces():
            for name in OUTPUTS:
                shape = (len(layout.positions), *piece[name].shape[1:])
                file.require_dataset(name, shape, np.float32)[rows] = piece[name]
        file.attrs.update(stamp("predictions", VERSION) | {"origin_px": layout.canvas.origin})
        file.attrs.update({"pixel_size_m": pixel_size_m} if pixel_size_m else {})
        file.update({"positions": layout.positions, "held_out": layout.held_out})
        file["stitched/held_out"] = region
        for group, picture in pictures.items():
            if picture:
                file.update({f"{group}/{name}": image for name, image in vars(picture).items()})


def _columns(check: Check, *, with_refined: bool) -> dict[str, dict[str, NDArray[Any]]]:
    columns = {f"PtychoNN (misfit {check.misfit:.2f})": vars(check.picture)}
    if with_refined and check.refinement:
        columns[f"Refined (misfit {check.refinement.misfit:.2f})"] = vars(check.refinement.picture)
    return columns


def _caption(metrics: dict[str, Any]) -> str:
    if (correlation := metrics.get("phase_correlation")) is None:
        return ""
    refined = metrics["refined"]["phase_correlation"] if metrics["image"] == "refined" else None
    return f"Held-out phase correlation {correlation:.3f}" + (
        f", and {refined:.3f} refined" if refined is not None else ""
    )


def _rejection(
    request: Request[ScanInference],
    check: Check,
    problem: str,
    warnings: list[str],
    pixel_size_m: float | None,
) -> LonghaulError:
    path = request.folder / REJECTED
    with durable.replacing(path, request.guard) as aside:
        draw_comparison(aside, _columns(check, with_refined=True), "Rejected", None, pixel_size_m)
    limit = max((check.improved or check).misfit, MAX_MISFIT)
    also = "".join(f" Also, {warning}." for warning in warnings)
    return LonghaulError(
        f"experiments.{request.experiment}, on datasets.{request.dataset}: {problem}.{also} "
        f"Look at {path}. To accept it, set infer.max_misfit above {limit:.2f}."
    )
