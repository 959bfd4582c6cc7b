"""The published crop and resize on one core, against a scikit-image call for each frame."""

import statistics
import sys
import timeit

import numpy as np
from skimage.transform import resize
from threadpoolctl import threadpool_limits

from longhaul.prepare.images import Crop, Resize
from longhaul.prepare.parts import samples_per_batch

TARGET = 10
TOLERANCE = 1e-5


def measure(dtype):
    radius = np.hypot(*(np.mgrid[:256, :256] - 128))
    counts = np.random.default_rng(0).poisson(1 + 3000 * np.exp(-radius / 12), (512, 256, 256))
    frames = counts.astype(dtype)
    crop, shrink, at_once = Crop(margin=32), Resize(size=64), samples_per_batch(frames[0].nbytes)

    def ours():
        starts = range(0, len(frames), at_once)
        return [shrink.apply(crop.apply(frames[n : n + at_once])) for n in starts]

    def theirs():
        options = {"preserve_range": True, "anti_aliasing": True}
        return [resize(frame[32:-32, 32:-32], (64, 64), **options) for frame in frames]

    expected = np.array(theirs())
    error = np.max(np.abs(np.concatenate(ours()) - expected) / expected)
    rounds = [[timeit.timeit(way, number=1) for way in (ours, theirs)] for _ in range(7)]
    fast, slow = (len(frames) / statistics.median(times) for times in zip(*rounds, strict=True))
    print(
        f"crop and resize, {dtype}: {fast:,.0f} frames/s against {slow:,.0f}, {fast / slow:.1f}× "
        f"(target: {TARGET}×); largest relative difference {error:.1e} (target: {TOLERANCE})"
    )
    return fast / slow >= TARGET and error <= TOLERANCE


if __name__ == "__main__":
    with threadpool_limits(1):
        met = [measure(dtype) for dtype in ("float32", "uint16")]
    sys.exit(not all(met))
