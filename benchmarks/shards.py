"""Writing, size, opening and gathering of shards, each against a baseline in the same run."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from scipy import sparse

from benchmarks.epochs import evict
from longhaul.shards import Dataset, write

KB, MB = 2**10, 2**20
ROUND_BATCHES = 4


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def median_ratio(slow, fast):
    """Of rounds that took turns, so that a busy spell falls on both."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def images(count, size):
    """Noisy float32 counts, which compress as a detector's frames do."""
    values = np.random.default_rng(0).integers(0, 200, (count, size // 4), np.uint8)
    return values.astype(np.float32)


def writing(root, target=5):
    samples = [(image, index) for index, image in enumerate(images(8192, 16 * KB))]

    def ours(folder):
        write(folder, samples, fields=["image", "label"], progress=False)

    def groups(folder):
        with h5py.File(folder / "groups.h5", "w") as file:
            for index, (image, label) in enumerate(samples):
                file.create_dataset(f"example_{index}/image", data=image)
                file.create_dataset(f"example_{index}/label", data=label)
            file.attrs["n_examples"] = len(samples)

    times = {ours: [], groups: []}
    for way in [ours, groups] * 5:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            times[way].append(timed(way, Path(folder)))
    fast, slow = (len(samples) / statistics.median(own) for own in times.values())
    ratio = median_ratio(times[groups], times[ours])
    print(
        f"writing at 16 KB, with checksums and fsync: {fast:,.0f} samples/s against {slow:,.0f} "
        f"for one group per example with neither, {ratio:.1f}× (target: {target}×)"
    )
    return ratio >= target


def molecule(rng, atoms):
    """A chain with branches and a few rings. Each bond has an order, and lies there twice."""
    later = np.arange(1, atoms)
    earlier = np.maximum(later - rng.integers(1, 4, atoms - 1), 0)
    rings = np.arange(5, atoms, 10)
    pairs = (np.concatenate([later, rings]), np.concatenate([earlier, rings - 5]))
    bonds = sparse.coo_array((rng.integers(1, 4, len(pairs[0])), pairs), (atoms, atoms), "f4")
    return {"atoms": rng.random((atoms, 8), np.float32), "bonds": bonds + bonds.T, "energy": 0.0}


def graphs(root, target=50):
    rng = np.random.default_rng(0)
    sizes = np.clip(rng.lognormal(3.5, 0.5, 4000), 6, 256).astype(int)
    samples = [molecule(rng, atoms) for atoms in sizes]
    dataset = write(root, samples, progress=False)
    batch = dataset.read(slice(None))
    padded = [batch[name].padded()[0] for name in ("atoms", "bonds")] + [batch["energy"]]
    filled = sum(map(np.count_nonzero, padded)) / sum(array.size for array in padded)
    before = sum(array.nbytes for array in padded)
    after = sum(path.stat().st_size for path in root.iterdir())
    print(
        f"molecules, {filled:.2%} filled when padded: {after / MB:.1f} MB uncompressed against "
        f"{before / MB:.0f} MB, {before / after:.0f}× smaller (target: {target}×)"
    )
    return before / after >= target


def opening(root, target_s=0.5):
    columns = {"image": images(16_000, 16 * KB), "label": np.arange(16_000)}
    files = write(root, columns, shards=1000, progress=False).files
    indices = np.random.default_rng(0).permutation(16_000)[:256]

    def ours():
        Dataset(root).read(indices)

    def plain():
        for path in files:
            with h5py.File(path) as file:
                len(file["image"])

    warm, theirs = (statistics.median(timed(way) for _ in range(5)) for way in (ours, plain))
    evict(root)
    print(
        f"opening 1,000 shards and drawing 256 samples: {warm:.3f} s (target: under {target_s} s), "
        f"{timed(ours):.3f} s from a cold cache; "
        f"h5py takes {theirs / warm:.1f}× as long to count their samples"
    )
    return warm < target_s


def gathering(root, size, batch_size, shards, compression=None, target=0.8):
    values = images((128 if compression else 1024) * MB // size, size)
    level = 1 if compression == "gzip" else None
    options = {"shards": shards, "compression": compression, "level": level}
    dataset = write(root, {"image": values}, progress=False, **options)
    batches = np.random.default_rng(0).permutation(len(values)).reshape(-1, batch_size)
    out = {"image": np.empty_like(values[:batch_size])}
    ways = {"memory": values.__getitem__, "read": dataset.read}
    if compression:
        ways["one thread"] = Dataset(root, threads=1).read
    else:
        ways["read_into"] = lambda indices: dataset.read_into(indices, out)

    def run(way, chosen):
        for indices in chosen:
            way(indices)

    evict(root)
    cold = len(values) / timed(run, dataset.read, batches)
    for way in list(ways.values())[2:]:
        run(way, batches)
    assert np.array_equal(dataset.read(batches[0])["image"], values[batches[0]])
    times, rng = {name: [] for name in ways}, np.random.default_rng(1)
    for _ in range(10 if compression else 200):
        for name in rng.permutation(list(ways)):
            times[name].append(timed(run, ways[name], rng.permutation(batches)[:ROUND_BATCHES]))
    rate = ROUND_BATCHES * batch_size / statistics.median(times["read"])
    ratios = {name: median_ratio(times["memory"], times[name]) for name in list(ways)[1:]}
    print(
        f"gathering {batch_size} of {size // KB:,} KB from {shards:,} shards, "
        f"{compression or 'uncompressed'}: {rate:,.0f} "
        f"samples/s, {cold:,.0f} in a first epoch from a cold cache; against NumPy from memory, "
        + ", ".join(f"{name} {ratio:.3f}×" for name, ratio in ratios.items())
        + (f" (target: {target}×)" if target else "")
    )
    return not target or ratios["read"] >= target


def main():
    measures = [
        (writing,),
        (graphs,),
        (opening,),
        (gathering, 16 * KB, 256, 16),
        # Shards of 1 MB, which are too small for huge pages, show what a bad layout costs.
        (gathering, 16 * KB, 256, 1000, None, None),
        (gathering, MB, 16, 128),
        *((gathering, 16 * KB, 256, 16, codec, None) for codec in ("zstd", "gzip", "lzf")),
        (gathering, MB, 16, 16, "zstd", None),
    ]
    met = []
    for measure, *arguments in measures:
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as root:
                met.append(measure(Path(root), *arguments))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
