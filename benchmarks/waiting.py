"""The share of training that goes on waiting for batches, as the receipts record it."""

import csv
import sys
import tempfile
from pathlib import Path

from benchmarks import real_scans
from benchmarks.measuring import report
from tests.project import Project

TARGET = 0.02
# AutoPhaseNN's is cut short. Later epochs wait less than the first.
SHORTER = {"experiments.autophasenn.train.epochs": 2}


def waits(project, name, over=None):
    project.run(f"train_{name}", over=over)
    (receipt,) = (each for each in project.receipts("train") if each["name"] == name)
    history = csv.DictReader(project.result(f"{name}/history.csv").decode().splitlines())
    seconds = sum(float(row["seconds"]) for row in history)
    share = receipt["run"]["waited_for_data_s"] / seconds
    return report(name, f"{share:.2%} of {seconds:.0f} s", f"under {TARGET:.0%}", share < TARGET)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        shipped = Project.create(Path(scratch, "shipped"))
        met = [waits(shipped, name, SHORTER) for name in ("ptychonn", "autophasenn", "unet")]
        met.append(waits(real_scans.star(Path(scratch, "star")), real_scans.NAME))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
