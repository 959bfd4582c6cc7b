"""Refining and scoring 64³ volumes, against the textbook iterations in SciPy, a volume at a time.

It runs on the GPU, if there is one.
"""

import statistics
import sys

import numpy as np
import torch

from benchmarks.measuring import report, seconds_of
from longhaul.models.autophasenn import refinement, scoring
from longhaul.models.autophasenn.settings import Refinement
from longhaul.training.devices import open_device
from tests import volumes
from tests.crystals import textbook

TARGET, ROUNDS = 2, 5


@torch.inference_mode()
def main():
    device, settings = open_device("benchmark", "auto", 0, 1), Refinement()
    count, random = refinement.batch_size(64, device), np.random.default_rng(0)
    means, truths = zip(*(volumes.noisy(volumes.diffraction(n)) for n in range(count)), strict=True)
    magnitudes = random.poisson(means).astype(np.float32)
    starts = np.stack([refinement.random_start(each, random) for each in magnitudes])
    crystals, measured, truths = (
        torch.from_numpy(each).to(device) for each in (starts, magnitudes, np.complex64(truths))
    )

    def plain():
        textbook(starts[0], magnitudes[0], settings)

    def refine():
        refinement.refine(crystals, measured, settings)[1].cpu()

    def score():
        scoring.errors(scoring.aligned(crystals, truths), truths)["object_error"].cpu()

    met = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rounds = [[seconds_of(work) for work in (plain, refine, score)] for _ in range(ROUNDS)]
        slow, refining, aligning = map(statistics.median, zip(*rounds, strict=True))
        ratio, where = slow * count / refining, f"{device}, threads: {threads}"
        found = f"{refining / count:.3f} s a volume against {slow:.2f}, {ratio:.1f}×"
        met.append(report(f"refinement ({where})", found, f"{TARGET}×", ratio >= TARGET))
        report(f"alignment and errors ({where})", f"{aligning / count * 1e3:.1f} ms a volume")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
