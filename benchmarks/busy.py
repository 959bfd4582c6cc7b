"""Training beside one busy process a core, against training on an idle machine.

Twice as long would be fair. The baseline is libgomp's own spin count.
"""

import csv
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.measuring import report
from longhaul import cpus
from tests.project import SNAKEMAKE, Project

MAX_SLOWDOWN, MAX_IDLE_COST = 3, 0.05
EPOCHS, ROUNDS = 3, 5
BASELINE = {"GOMP_SPINCOUNT": "300000"}
seeds = count()


def training_seconds(project, env, busy=0):
    train = f"{{epochs: {EPOCHS}, seed: {next(seeds)}}}"
    (project.folder / "short.yaml").write_text(f"experiments: {{ptychonn: {{train: {train}}}}}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
    }
    with ExitStack() as stack:
        for _ in range(busy):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        # In this session, like the busy processes: Linux may share time by session, not by thread.
        subprocess.run(
            [SNAKEMAKE, "train_ptychonn", "--configfile", "short.yaml"],
            cwd=project.folder,
            env=inherited | env,
            check=True,
            capture_output=True,
        )
    history = csv.DictReader(project.result("ptychonn/history.csv").decode().splitlines())
    return sum(float(row["seconds"]) for row in history)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        project, cores = Project.create(Path(scratch)), cpus.available()
        project.run("shard_ptychonn")
        turns = [[training_seconds(project, env) for env in ({}, BASELINE)] for _ in range(ROUNDS)]
        ours, baseline = map(median, zip(*turns, strict=True))
        busy = median(training_seconds(project, {}, cores) for _ in range(3)) / ours
        busy_baseline = training_seconds(project, BASELINE, cores) / baseline
    report("idle", f"{ours:.2f} s, and the baseline {baseline:.2f} s")
    report("the baseline's slowdown when busy", f"{busy_baseline:.1f}×")
    cost = ours / baseline - 1
    met = report("cost when idle", f"{cost:+.1%}", f"{MAX_IDLE_COST:.0%}", cost < MAX_IDLE_COST)
    return report("slowdown", f"{busy:.1f}×", f"{MAX_SLOWDOWN}×", busy <= MAX_SLOWDOWN) and met


if __name__ == "__main__":
    sys.exit(not main())
