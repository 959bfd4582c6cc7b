"""Reconstruct the object from all or part of a scan."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.job import Job, Outcome
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.canvas import Canvas, nearest
from longhaul.models.ptychonn.diffraction import Frames, Indices, magnitudes_of
from longhaul.models.ptychonn.given import read_object, read_probe, require_same_pixels
from longhaul.models.ptychonn.labelling import MAX_MISFIT, Labelling, LabellingResult
from longhaul.models.ptychonn.orientations import format_orientation
from longhaul.models.ptychonn.probes import Probe, shifted
from longhaul.models.ptychonn.reconstruction import FIGURE, FILE
from longhaul.models.ptychonn.search import Search
from longhaul.models.ptychonn.steps import Reconstruct
from longhaul.models.ptychonn.stitching import Picture, Stitcher
from longhaul.models.request import REJECTED
from longhaul.models.resumable_batches import remembered_in
from longhaul.models.stage_step import StepJob
from longhaul.preemption import Durations, Paused
from longhaul.prepare.parts import samples_per_batch
from longhaul.prepare.samples import FRAMES, IDENTITY, LABELS, VALID, Batch, Samples
from longhaul.prepare.step import Transform, UnfitError
from longhaul.progress import Progress
from longhaul.report.figure import draw_labels
from longhaul.store.arrays import load_arrays, save_arrays
from longhaul.training.devices import describe_device, open_job_device

log = logging.getLogger(__name__)

KIND, VERSION = "reconstruction-checkpoint", 2
CHECKPOINT_EVERY_S = 2.0


def run(given: StepJob[Reconstruct]) -> Outcome:
    job, files = given.job, given.files
    key = f"datasets.{files.dataset}.prepare: reconstruct.device"
    device = open_job_device(job, asked_by=key)
    checkpoint = job.folder.work / f"{job.inputs_digest}.npz"
    state = _restore(checkpoint)
    job.preemption.begin(len(state.errors) if state else 0, "passes")
    labelling = _labelling(given, device)
    state = _solve(job, labelling, state or labelling.first_estimate(), checkpoint)
    result = labelling.finish(state)
    found, figure = result.found, job.folder.path / (REJECTED if result.problem else FIGURE)
    with durable.replacing(figure, job.guard) as aside:
        _draw(aside, result, labelling)
    if result.problem:
        raise LonghaulError(
            f"datasets.{files.dataset}.prepare, step reconstruct: {result.problem}. Look at "
            f"{figure}. To accept it, set the step's max_misfit above "
            f"{max(result.misfit, MAX_MISFIT):.2f}."
        )
    found.save(job.folder.path / FILE, job.guard)
    moved = found.positions - state.first_positions
    facts = {
        "frames": len(found.frames),
        "error": float(found.errors[-1]),
        "misfit": result.misfit,
        "positions_taken_as": format_orientation(found.orientation),
        "positions_moved_px": float(np.sqrt(np.mean(moved**2))),
    }
    log.info("%d frames; the misfit is %.3f.", len(found.frames), result.misfit)
    outputs = dict.fromkeys((job.folder.path / FILE, figure))
    return Outcome(outputs, facts, describe_device(device, "float32"))


def _labelling(given: StepJob[Reconstruct], device: torch.device) -> Labelling:
    job, step, files, samples = given.job, given.step, given.files, given.samples
    positions = samples.positions()
    assert positions is not None

    def stop_if_told() -> None:
        if job.preemption.should_stop():
            raise Paused

    transform, chosen = given.transform(), step.chooses(positions) & given.usable()
    magnitudes, numbers, labels = None, list[int](), None
    for start in range(0, samples.count, at_once := samples_per_batch(samples.bytes_each)):
        stop_if_told()
        rows = start + np.flatnonzero(chosen[start : start + at_once])
        batch, rows = _lit_frames(samples, transform, rows) if len(rows) else ({}, rows)
        if not len(rows):
            continue
        if magnitudes is None:
            magnitudes = torch.empty((int(chosen.sum()), *batch[FRAMES].shape[1:]))
        magnitudes[len(numbers) :][: len(rows)] = magnitudes_of(batch[FRAMES], batch.get(VALID))
        numbers += rows.tolist()
        if step.image == LABELS:
            size = batch[LABELS].shape[1:]
            labels = labels or Stitcher(Canvas.around(positions[chosen], size), size)
            labels.add(np.abs(batch[LABELS]), np.angle(batch[LABELS]), positions[rows])
    if magnitudes is None or magnitudes[: len(numbers)].max() <= 0:
        raise UnfitError("the frames hold no counts. Check the member, and any threshold")
    frames, stated = Frames.held(magnitudes[: len(numbers)], device), positions[numbers]
    probe, image = _given(step, files, samples)
    image = (labels.averaged().image, labels.canvas) if labels else image
    remembered = remembered_in(job.folder.work / job.inputs_digest, job.guard)
    search = Search.of(frames, stated, stop_if_told, remembered)
    return Labelling(step, frames, np.array(numbers), stated, search, probe, image)


def _lit_frames(samples: Samples, transform: Transform, rows: Indices) -> tuple[Batch, Indices]:
    """The frames in `rows` after the earlier steps, without blank ones; and their rows."""
    start, stop = int(rows[0]), int(rows[-1]) + 1
    batch = transform(
        samples.read(start, stop) | {IDENTITY: np.arange(start, stop, dtype=np.uint64)}
    )
    if batch[FRAMES].dtype.kind == "c":
        raise UnfitError("the frames are complex. Name the counts that the detector measured")
    if VALID in batch:
        rows = rows[batch[VALID][rows - start].any(axis=(1, 2))]
    return {name: values[rows - start] for name, values in batch.items()}, rows


def _given(
    step: Reconstruct, files: Files, samples: Samples
) -> tuple[Probe | None, tuple[NDArray[Any], Canvas] | None]:
    probe = read_probe(step.probe, files) if step.probe else None
    if step.image is None or isinstance(step.image, str):
        return probe, None
    given = read_object(step.image, files)
    require_same_pixels(step.image, files, samples.geometry)
    # The object's origin is rounded to whole pixels, so the probe is shifted to match.
    top, left = nearest(np.array(given.origin)).tolist()
    probe = None if probe is None else shifted(probe, np.subtract((top, left), given.origin))
    return probe, (given.values.astype(np.complex64), Canvas((top, left), given.values.shape[:2]))


def _solve(job: Job, labelling: Labelling, state: pie.Estimate, checkpoint: Path) -> pie.Estimate:
    done, passes = len(state.errors), labelling.passes(state)
    durations, saves, saved_at_s = Durations(), Durations(), time.monotonic()

    def save() -> None:
        nonlocal done, saved_at_s
        if len(state.errors) > done:
            with saves.timing():
                save_arrays(checkpoint, KIND, VERSION, vars(state), job.guard)
            done, saved_at_s = len(state.errors), time.monotonic()
            job.preemption.saved(done)

    title = f"reconstruct {job.options['dataset']}"
    with Progress(title, labelling.validated_after, "passes", done) as bar:
        try:
            while len(state.errors) < labelling.validated_after:
                if job.preemption.should_stop(durations.slowest_s + saves.slowest_s):
                    raise Paused
                with durations.timing():
                    state = next(passes)
                bar.advance()
                if time.monotonic() - saved_at_s >= CHECKPOINT_EVERY_S:
                    save()
        except Paused:
            save()
            raise
    save()
    return state


def _restore(checkpoint: Path) -> pie.Estimate | None:
    if not checkpoint.exists():
        return None
    arrays = load_arrays(checkpoint, KIND, VERSION)
    if arrays is None:
        log.warning("%s is damaged, so the reconstruction starts again.", checkpoint)
        return None
    log.info("Resuming after pass %d.", len(arrays["errors"]))
    return pie.Estimate(**arrays)


def _draw(path: Path, result: LabellingResult, labelling: Labelling) -> None:
    found = result.found
    size = tuple(max(side // 3, 1) for side in found.frame_shape)
    canvas = Canvas.around(found.positions, size)
    picture = Picture.of(
        canvas.take(found.image, found.canvas), canvas.covered(found.positions, size)
    )
    mean = np.where(found.valid, np.fft.fftshift(labelling.search.mean), np.nan)
    caption = (
        f"{'Rejected: ' * bool(result.problem)}{len(found.frames):,} frames, with the positions as "
        f"{format_orientation(found.orientation)}. Misfit {result.misfit:.3f}"
    )
    draw_labels(path, vars(picture), found.probe, mean, caption)
