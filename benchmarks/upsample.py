"""The noisy recipe, 32³ to 64³: on one core against plain NumPy, and on two against one."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from longhaul.formats.members import Files
from longhaul.models.autophasenn.upsampling import Upsample
from longhaul.prepare.step import Context
from longhaul.stages.forks import forked
from tests import volumes

TARGET, TARGET_ON_TWO = 8, 1.8
ROUNDS = 9
CRYSTALS = [volumes.diffraction(seed) for seed in range(20)]

upsample = Upsample().bind(Context(Files("benchmark", {}), {}))
random = np.random.default_rng(0)


def plain(number):
    means, crystal = volumes.noisy(CRYSTALS[number % len(CRYSTALS)])
    random.poisson(means).astype(np.float32), crystal.astype(np.complex64)


def ours(number):
    volume = CRYSTALS[number % len(CRYSTALS)]
    upsample({"diffraction": volume[np.newaxis], "identity": np.array([number], np.uint64)})


def unshared(number):
    """Work that holds no lock and stays in the cache: the most that a second core can give here."""
    np.random.default_rng(number).gamma(2.0, size=50_000)


def ms_each(way, count, threads=1, clock=time.perf_counter):
    """On the prepare stage's workers, which are started within the time."""

    def work(first, _):
        for number in range(first, count, threads):
            way(number)

    began = clock()
    with forked(work, threads, bool) as do, ThreadPoolExecutor(threads) as workers:
        list(workers.map(do, range(threads)))
    return (clock() - began) / count * 1e3


def medians(*timings):
    """In turns, so that a busy moment weighs on all alike."""
    rounds = [[timing() for timing in timings] for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    ours(0)
    slow, fast = medians(
        lambda: ms_each(plain, 20, clock=time.process_time),
        lambda: ms_each(ours, 160, clock=time.process_time),
    )
    print(
        f"one core: {fast:.2f} ms of CPU a volume against {slow:.1f}, {slow / fast:.1f}× "
        f"(target: {TARGET}×)"
    )
    one, two, free_one, free_two = medians(
        lambda: ms_each(ours, 400),
        lambda: ms_each(ours, 800, 2),
        lambda: ms_each(unshared, 400),
        lambda: ms_each(unshared, 800, 2),
    )
    print(
        f"two cores: {1e3 / two:.0f} volumes/s against {1e3 / one:.0f}, {one / two:.2f}× (target: "
        f"{TARGET_ON_TWO}×); workers that share nothing gain {free_one / free_two:.2f}× here"
    )
    return slow / fast >= TARGET and one / two >= TARGET_ON_TWO


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(not main())
