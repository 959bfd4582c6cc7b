"""What coming back costs, on the test cluster: the published PtychoNN on the default dataset."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

from tests.cluster.slurm import Cluster, obstacle
from tests.cluster.study import Study
from tests.project import Project

BATCH, EVERY_S = 16, 5
OVER = {
    "experiments.ptychonn.model.design": "published",
    "experiments.ptychonn.train": {"epochs": 1, "batch_size": BATCH, "checkpoint_every_s": EVERY_S},
}
BARE = "import torch"


def bare_start_s():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", BARE], check=True)
    return time.perf_counter() - began


def interrupted_run(study):
    """A planned stop early in the epoch and one late in it, and kill -9 between them."""
    study.project.run("shard_ptychonn")
    total = -(-study.project.receipts("shard")[0]["facts"]["splits"]["train"] // BATCH)
    command = study.type("--profile", "slurm", "train_ptychonn", over=OVER)
    for share, number in [(0.05, signal.SIGUSR1), (0.5, signal.SIGKILL), (0.9, signal.SIGUSR1)]:
        study.new_steps(command, 1)
        command.until(lambda share=share: len(study.steps()) >= share * total)
        os.kill(study.steps()[-1].pid, number)
    run = command.end()
    assert run.code == 0, run.output
    return total


def main():
    if reason := obstacle():
        print(f"Not measured: {reason}.")
        return
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        with closing(Study(Project.create(Path(scratch)), cluster)) as study:
            total = interrupted_run(study)
        rows, steps, bare_s = study.allocations, study.steps(), bare_start_s()
    print(f"Importing torch: {bare_s:.1f} s")
    for row, pid in zip(rows, dict.fromkeys(step.pid for step in steps), strict=True):
        times = [step.time for step in steps if step.pid == pid]
        first_s = times[0] - datetime.fromisoformat(row["allocated"]).timestamp()
        saved = min(row["done_after"], total) - row["done_before"]
        lost_s = times[-1] - times[saved - 1]
        print(
            f"From step {row['done_before']} of {total}: the first step ends {first_s:.1f} s into "
            f"the allocation (target: under 15; {first_s / bare_s:.1f}× the above). It ends by "
            f"{row['why']}, and {len(times) - saved} steps are repeated: {lost_s:.1f} s, with "
            f"checkpoint_every_s: {EVERY_S}."
        )


if __name__ == "__main__":
    main()
