"""`snakemake -n` on the shipped configs, against Snakemake on an empty Snakefile."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.project import REAL_DATA, Project

TARGET = 1.5
ROUNDS = 15


def main():
    with tempfile.TemporaryDirectory() as scratch:
        ours, empty = Project.create(Path(scratch, "ours")), Project(Path(scratch, "empty"))
        empty.folder.mkdir()
        (empty.folder / "Snakefile").touch()
        examples = [str(path) for path in sorted(ours.folder.glob("config/examples/*.yaml"))]
        over = {"datasets.membrane.files.slices.path": str(REAL_DATA / "membrane")}
        cases = {
            "empty Snakefile": lambda: empty.run("-n"),
            "default config": lambda: ours.run("-n"),
            "with every example": lambda: ours.run("-n", files=examples, over=over),
        }
        seconds = {name: [] for name in cases}
        # In turns, so that a busy moment weighs on all alike.
        for _ in range(ROUNDS):
            for name, case in cases.items():
                began = time.perf_counter()
                case()
                seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ratios = {name: median / medians["empty Snakefile"] for name, median in medians.items()}
    for name, median in medians.items():
        print(f"snakemake -n, {name}: {median:.2f} s, {ratios[name]:.2f}× (target: {TARGET}×)")
    return max(ratios.values()) <= TARGET


if __name__ == "__main__":
    sys.exit(not main())
