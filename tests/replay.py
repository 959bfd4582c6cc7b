"""Writes a scan at a set rate, as a detector would: python -m tests.replay --help

It starts when a line arrives on its standard input, and prints the time of the first frame. At
the end, it prints the most seconds by which it wrote a frame late.
"""

import argparse
import io
import sys
import time
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import tifffile

TICK_S = 0.01


class Table:
    """Positions, appended to a CSV file whose last line is cut short until the next ones come."""

    def __init__(self, path):
        self._file, self._held = path.open("wb", buffering=0), b"frame,y,x\n"
        self._count = 0

    def add(self, positions):
        rows = (f"{n},{y!r},{x!r}\n" for n, (y, x) in enumerate(positions.tolist(), self._count))
        text = self._held + "".join(rows).encode()
        self._file.write(text[:-6])
        self._held, self._count = text[-6:], self._count + len(positions)

    def close(self):
        self._file.write(self._held)
        self._file.close()


class Swmr:
    """One file, with its frames in `data` and its positions in `scan`."""

    SCAN, POSITIONS = "scan.h5", "scan.h5"

    def __init__(self, folder, frame, total):
        self._file = h5py.File(folder / self.SCAN, "w", libver="latest")
        self._datasets = [
            self._file.create_dataset(name, (0, *shape), dtype, None, **options)
            for name, shape, dtype, rows in (
                ("data", frame.shape, frame.dtype, 1),
                ("scan", (2,), float, 256),
            )
            for options in [{"maxshape": (None, *shape), "chunks": (rows, *shape)}]
        ]
        self._file.swmr_mode = True

    def add(self, *arrays):
        for dataset, rows in zip(self._datasets, arrays, strict=True):
            dataset.resize(len(dataset) + len(rows), 0)
            # A reader may now see the new shape, before the values.
            dataset.flush()
            dataset[-len(rows) :] = rows
            dataset.flush()

    def close(self):
        self._file.close()


class Master:
    """An Eiger's files. Each data file is written in place, and not in SWMR mode."""

    SCAN, POSITIONS = "scan_master.h5", "positions.csv"
    EACH = 200

    def __init__(self, folder, frame, total):
        self._folder, self._total, self._count, self._file = folder, total, 0, None
        self._table = Table(folder / self.POSITIONS)
        with h5py.File(folder / self.SCAN, "w") as file:
            for number in range(1, 1 + -(-total // self.EACH)):
                link = h5py.ExternalLink(f"scan_data_{number:06}.h5", "/entry/data/data")
                file[f"entry/data/data_{number:06}"] = link
            file["entry/instrument/detector/detectorSpecific/nimages"] = total
            file["entry/instrument/detector/detectorSpecific/ntrigger"] = 1

    def add(self, frames, positions):
        self._table.add(positions)
        while len(frames):
            number, row = divmod(self._count, self.EACH)
            if not row:
                self._file = h5py.File(self._folder / f"scan_data_{number + 1:06}.h5", "w")
                shape = (min(self.EACH, self._total - self._count), *frames.shape[1:])
                options = {"chunks": (1, *shape[1:]), **hdf5plugin.Bitshuffle()}
                self._data = self._file.create_dataset(
                    "entry/data/data", shape, frames.dtype, **options
                )
            some, frames = np.split(frames, [len(self._data) - row])
            self._data[row : row + len(some)] = some
            self._count += len(some)
            if row + len(some) == len(self._data):
                self._file.close()

    def close(self):
        self._table.close()


class Folder:
    """A TIFF for each frame, written in place. The positions come after their frames."""

    SCAN, POSITIONS = "frames", "positions.csv"

    def __init__(self, folder, frame, total):
        self._folder, self._count = folder / self.SCAN, 0
        self._folder.mkdir()
        tifffile.imwrite(content := io.BytesIO(), frame)
        assert content.getvalue().endswith(frame.tobytes())
        self._header = content.getvalue()[: -frame.nbytes]
        self._table = Table(folder / self.POSITIONS)

    def add(self, frames, positions):
        # Backwards, as several threads might finish them.
        for number, frame in reversed(list(enumerate(frames, self._count))):
            (self._folder / f"frame_{number}.tif").write_bytes(self._header + frame.tobytes())
        self._count += len(frames)
        self._table.add(positions)

    def close(self):
        self._table.close()


WRITERS = {kind.__name__.lower(): kind for kind in (Swmr, Master, Folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=WRITERS)
    parser.add_argument("source", help="an .npz with the frames in `data`, and positions in `scan`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("rate", type=float, help="frames per second")
    parser.add_argument("--pause-at", type=int, help="wait for another line after so many frames")
    args = parser.parse_args()
    with np.load(args.source) as source:
        frames, positions = source["data"], source["scan"]
    sys.stdin.readline()
    # With more positions than frames, the frames are repeated.
    total, done, late_s = len(positions), 0, 0.0
    writer, began_s = WRITERS[args.kind](args.folder, frames[0], total), time.time()
    print(began_s, flush=True)
    for stop in filter(None, (args.pause_at, total)):
        while done < stop:
            time.sleep(TICK_S)
            if (due := min(int((time.time() - began_s) * args.rate), stop)) > done:
                writer.add(frames[np.arange(done, due) % len(frames)], positions[done:due])
                done, late_s = due, max(late_s, time.time() - began_s - done / args.rate)
        if stop < total:
            sys.stdin.readline()
            began_s = time.time() - done / args.rate
    writer.close()
    print(late_s, flush=True)


if __name__ == "__main__":
    main()
