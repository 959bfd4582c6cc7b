"""Reconstruct the object from all or part of a scan."""

import logging
import time

import numpy as np
from numpy.typing import NDArray

from longhaul.config.dataset import Recipe
from longhaul.config.survey import Survey
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import normalised
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.steps import read_image
from longhaul.prepare.parts import samples_per_batch
from longhaul.prepare.samples import FRAMES, Samples
from longhaul.prepare.step import Context, Transform, blaming, chain
from longhaul.progress import Progress
from longhaul.stages.job import Job, Outcome

log = logging.getLogger(__name__)

CHECKPOINT_EVERY_S = 2.0


def run(job: Job) -> Outcome:
    recipe, files = Recipe.model_validate(job.settings), job.files()
    Survey.model_validate(job.options["survey"]).run(files)
    samples, step = Samples(recipe.fields, files), recipe.reconstruct
    positions = samples.positions()
    assert step is not None
    assert positions is not None
    with blaming(files.dataset, step):
        chosen = step.chooses(positions)
        magnitudes = _magnitudes(samples, chain(recipe.prepare, Context(files, {})), chosen)
        pie.check_frames(magnitudes)
        state = pie.first_guess(magnitudes, positions[chosen], read_image(step.probe, files))

    checkpoint = job.folder.work / f"{job.inputs_digest}.npz"
    if checkpoint.exists():
        state = Reconstruction.load(checkpoint)
        log.info("Resuming after %d passes.", len(state.errors))
    passes, saved_at_s = pie.refine(state, magnitudes, step.passes, step.seed), time.monotonic()
    with Progress(f"reconstruct {files.dataset}", step.passes, "passes", len(state.errors)) as bar:
        for state in passes:
            bar.advance()
            if time.monotonic() - saved_at_s >= CHECKPOINT_EVERY_S:
                state.save(checkpoint, job.guard)
                saved_at_s = time.monotonic()
    normalised(state).save(job.folder.path / FILE, job.guard)
    first, last = state.errors[[0, -1]].tolist()
    log.info("%d frames; the error fell from %.4f to %.4f.", len(magnitudes), first, last)
    return Outcome({job.folder.path / FILE: None}, {"frames": len(magnitudes), "error": last})


def _magnitudes(
    samples: Samples, transform: Transform, chosen: NDArray[np.bool_]
) -> NDArray[np.float32]:
    shape = transform(samples.read(0, 1))[FRAMES].shape[1:]
    magnitudes, filled = np.empty((int(chosen.sum()), *shape), np.float32), 0
    at_once = samples_per_batch(samples.bytes_each)
    for start in range(0, samples.count, at_once):
        wanted = chosen[start : start + at_once]
        if wanted.any():
            frames = transform(samples.read(start, start + len(wanted)))[FRAMES][wanted]
            magnitudes[filled : filled + len(frames)] = pie.magnitudes_of(frames)
            filled += len(frames)
    return magnitudes
