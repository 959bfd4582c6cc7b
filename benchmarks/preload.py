"""What `preload` gains on an epoch like LS4GAN toytools', and the memory that it takes.

Workers are forked, unless the arguments name start methods, such as spawn.
"""

import csv
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

from longhaul.loader import Crops, Loader, preload
from tests.processes import children

SPEED_TARGET, MEMORY_TARGET = 100, 1.15
SAMPLES, BATCH, WORKERS, RANKS = 410, 32, 4, 2
# 5 MiB of float32, as theirs.
IMAGES, IMAGE_SHAPE, CROP = 10, (960, 1366), 128
MEMORY_SAMPLES, SAMPLE_BYTES = 2**14, 2**17

warnings.filterwarnings("ignore", "This DataLoader will create")


class Toyzero:
    """It opens both of a sample's images each time, as toytools does."""

    def __init__(self, folder):
        with (folder / "index.csv").open() as index:
            self.folder, self.rows = folder, list(csv.DictReader(index))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row, pair = self.rows[index], []
        x, y = int(row["x"]), int(row["y"])
        for side in ("fake", "real"):
            with np.load(self.folder / side / row["image"]) as file:
                crop = file[file.files[0]][x : x + CROP, y : y + CROP]
            pair.append((crop - float(row["bkg"])).astype(np.float32))
        return pair


def write_toyzero(folder):
    """A detector's pedestal, with signal in a twentieth of the pixels."""
    rng = np.random.default_rng(0)
    for side in ("fake", "real"):
        (folder / side).mkdir()
        for number in range(IMAGES):
            signal = rng.poisson(30, IMAGE_SHAPE) * (rng.random(IMAGE_SHAPE) < 0.05)
            np.savez_compressed(folder / side / f"{number}.npz", (900 + signal).astype("f4"))
    corners = rng.integers(0, np.subtract(IMAGE_SHAPE, CROP), (SAMPLES, 2))
    rows = [f"{n},{n % IMAGES}.npz,{x},{y},{CROP},{CROP},900" for n, (x, y) in enumerate(corners)]
    (folder / "index.csv").write_text("\n".join(["index,image,x,y,width,height,bkg", *rows]))


def epoch_s(loader, rounds):
    def once():
        began = time.perf_counter()
        assert sum(len(fake) for fake, _ in loader) == SAMPLES
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(rounds))


def speed(folder):
    write_toyzero(folder)
    plain, began = Toyzero(folder), time.perf_counter()
    loaded = preload(plain, workers=2)
    middle = time.perf_counter()
    crops = preload(Crops(folder / "index.csv"))
    loading_s, crops_s = middle - began, time.perf_counter() - middle
    np.testing.assert_equal(loaded.read(slice(None)), list(crops.read(slice(None)).values()))
    slow = epoch_s(DataLoader(plain, BATCH, shuffle=True, num_workers=WORKERS), 1)
    fast = epoch_s(Loader(loaded, BATCH, shuffle=True, device="cpu"), 21)
    same, alone = (
        epoch_s(DataLoader(loaded, BATCH, shuffle=True, num_workers=n), 5) for n in (WORKERS, 0)
    )
    print(
        f"toytools' epoch: {slow:.2f} s plain; preloaded, {fast * 1e3:.1f} ms in our loader, "
        f"{slow / fast:.0f}× (target: {SPEED_TARGET}×)\n"
        f"  in torch's DataLoader: {slow / same:.0f}× with its {WORKERS} workers, "
        f"{slow / alone:.0f}× with none\n"
        f"  preloading takes {loading_s:.2f} s on two threads; as Crops, {crops_s:.2f} s on one"
    )
    return slow / fast >= SPEED_TARGET


class Filled:
    """With one distinct sample it is no data, but gives the workers the same batches to make."""

    def __init__(self, distinct):
        self.distinct = distinct

    def __len__(self):
        return self.distinct

    def __getitem__(self, index):
        return np.full(SAMPLE_BYTES // 4, index, np.float32)


def be_a_rank(rank, distinct, start_method, barrier):
    loaded = preload(Filled(distinct))
    order = np.random.default_rng(0).permutation(MEMORY_SAMPLES)[rank::RANKS] % distinct
    options = {"persistent_workers": True, "multiprocessing_context": start_method}
    loader = DataLoader(loaded, BATCH, sampler=order.tolist(), num_workers=WORKERS, **options)
    assert sum(int(batch[:, -1].sum()) for batch in loader) == order.sum()
    barrier.wait()
    barrier.wait()


def pss_bytes(distinct, start_method):
    """Of all ranks and their workers, after an epoch."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(RANKS + 1, timeout=300)
    arguments = [(rank, distinct, start_method, barrier) for rank in range(RANKS)]
    ranks = [context.Process(target=be_a_rank, args=each) for each in arguments]
    for rank in ranks:
        rank.start()
    barrier.wait()
    processes = [psutil.Process(rank.pid) for rank in ranks]
    processes += [psutil.Process(pid) for rank in ranks for pid in children(rank.pid)]
    assert len(processes) == RANKS * (1 + WORKERS)
    total = sum(process.memory_full_info().pss for process in processes)
    barrier.wait()
    for rank in ranks:
        rank.join()
    return total


def memory(start_method):
    data = MEMORY_SAMPLES * SAMPLE_BYTES
    above = pss_bytes(MEMORY_SAMPLES, start_method) - pss_bytes(1, start_method)
    print(
        f"{RANKS} ranks × {WORKERS} workers by {start_method}, on {data / 2**30:.0f} GiB: PSS is "
        f"{above / data:.3f}× the data above none (target: under {MEMORY_TARGET}×)"
    )
    return above / data < MEMORY_TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        met = [speed(Path(scratch))]
    met += [memory(start_method) for start_method in sys.argv[1:] or ["fork"]]
    sys.exit(not all(met))
