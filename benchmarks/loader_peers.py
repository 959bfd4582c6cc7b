"""Shuffled samples a second, against the best of five other loaders.

The peers get an environment of their own, build/peers, which this makes. Each loader runs with no
worker and with two, in a process of its own, and its better rate counts.
"""

import atexit
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.epochs import SCRATCH, SIZES, evict, frames, samples_a_second

TARGETS = {"16 KB": 3, "1 MB": 2}
WORKERS = (0, 2)
WARM_EPOCHS = 3
ENVIRONMENT, NEEDS = SCRATCH / "peers", Path(__file__).with_name("peers.txt")


def in_own_environment():
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / NEEDS.name
    if not installed.exists() or installed.read_bytes() != NEEDS.read_bytes():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", NEEDS], check=True)
        shutil.copy(NEEDS, installed)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
        # The peers' caches go there too.
        places = dict.fromkeys(("TMPDIR", "HF_HOME", "LITDATA_CACHE_DIR"), scratch)
        environment = os.environ | places | {"PYTHONPATH": str(SCRATCH.with_name("src"))}
        command = [python, "-m", "benchmarks.loader_peers", scratch]
        return subprocess.run(command, env=environment).returncode


def apart(work, *arguments):
    """It leaves no map, thread or cache behind. The peers' environment lacks measuring's needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *arguments).result()


def write(system, folder, side):
    columns = frames(side)
    system.write(folder, columns)
    return len(columns["label"])


def cold_and_warm(system, folder, batch, workers, samples):
    atexit._clear()
    evict(folder)
    loader = system.loader(folder, batch, workers)
    cold, *warm = (samples_a_second(loader, samples) for _ in range(1 + WARM_EPOCHS))
    del loader
    # A forked process would skip these, and mosaicml-streaming frees its shared memory in one.
    atexit._run_exitfuncs()
    return cold, statistics.median(warm)


def measure(system, size, scratch):
    (side, batch), folder = SIZES[size], Path(scratch, "samples")
    samples = apart(write, system, folder, side)
    rates = [apart(cold_and_warm, system, folder, batch, count, samples) for count in WORKERS]
    shutil.rmtree(folder)
    cold, warm = map(max, zip(*rates, strict=True))
    each = ", ".join(f"{rate[1]:,.0f} with {n}" for n, rate in zip(WORKERS, rates, strict=True))
    print(f"  {system.name}: {warm:,.0f} samples/s ({each} workers); cold {cold:,.0f}", flush=True)
    return cold, warm


def compare(size, scratch):
    from benchmarks.peers import OURS, PEERS

    print(f"{size} a sample:", flush=True)
    ours, *peers = (measure(system, size, scratch) for system in (OURS, *PEERS))
    cold, warm = (own / max(others) for own, *others in zip(ours, *peers, strict=True))
    print(f"{size}: {warm:.1f}× the best peer (target: {TARGETS[size]}×); cold, {cold:.1f}×")
    return warm >= TARGETS[size]


if __name__ == "__main__":
    if len(sys.argv) == 1:
        SCRATCH.mkdir(exist_ok=True)
        sys.exit(in_own_environment())
    warnings.simplefilter("ignore")
    met = [compare(size, sys.argv[1]) for size in SIZES]
    sys.exit(not all(met))
