"""CPU time and peak memory through real Snakemake, at a usual size and at ten times that.

Memory is the anonymous memory of a stage's largest process, sampled as it runs. Mapped pages, of
shards and libraries, are counted apart: the kernel takes them back when it needs them. It needs
Linux, and 5 GB of scratch space.
"""

import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from benchmarks.measuring import picked, report
from longhaul.store.digests import SETTLED_AFTER_S
from tests.pictures import write_pairs
from tests.processes import descendants
from tests.project import SNAKEMAKE, Project, finish

TIMES = 10
# Lists of files, shards and positions have to grow. Samples must not be held.
MOST_GROWTH_MB = 64
CAP_MB = 1000
SAMPLE_EVERY_S = 0.1
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass
class Cost:
    seconds: dict = field(default_factory=dict)  # by process
    anonymous_mb: float = 0.0
    mapped_mb: float = 0.0

    @property
    def cpu_s(self):
        return sum(self.seconds.values())

    def note(self, process):
        times, memory = process.cpu_times(), process.memory_info()
        self.seconds[process] = times.user + times.system
        self.anonymous_mb = max(self.anonymous_mb, (memory.rss - memory.shared) / 1e6)
        self.mapped_mb = max(self.mapped_mb, memory.shared / 1e6)


def start(project, target, cores=1, **options):
    """Under the cap, which the kernel holds each process's private, writable memory to."""
    command = (f"--data={CAP_MB * 10**6}", SNAKEMAKE, target, f"--cores={cores}")
    return project.start(*command, program="prlimit", env=ONE_THREAD, **options)


def costs_of(project, target, **options):
    """By stage, with Snakemake's own process as one."""
    costs, command = defaultdict(Cost), start(project, target, **options)
    snakemake = psutil.Process(command.pid)
    with ThreadPoolExecutor(1) as reader:
        run = reader.submit(finish, command, 3600)
        while not run.done():
            with suppress(psutil.Error):
                costs["snakemake"].note(snakemake)
                for job in map(psutil.Process, descendants(command.pid)):
                    # A forked job and its workers are named after its stage and task.
                    stage, _, task = job.name().partition(" ")
                    if task:
                        costs[stage].note(job)
            time.sleep(SAMPLE_EVERY_S)
    if run.result().code:
        sys.exit(run.result().output)
    return costs


def children_cpu_s():
    """Exact, unlike a stage's, which lacks each job's last moment."""
    return os.times().children_user + os.times().children_system


def compared(scratch, what, usual, config_for, target, **options):
    """`config_for(folder, count)` makes the input. The larger project stays in scratch/large."""
    both, totals_s = [], []
    for name, count in (("usual", usual), ("large", TIMES * usual)):
        project = Project.create(scratch / name, config_for(scratch / name, count))
        before_s = children_cpu_s()
        both.append(costs_of(project, target, **options))
        totals_s.append(children_cpu_s() - before_s)
    print(f"  {usual:,} → {TIMES * usual:,} {what}")
    print(f"  {'':10}{'CPU seconds':>18}{'anonymous MB':>18}{'mapped MB':>18}")
    pairs = {stage: (both[0][stage], large) for stage, large in both[1].items() if stage in both[0]}
    for stage, (small, large) in pairs.items():
        print(
            f"  {stage:10}{small.cpu_s:10.1f} →{large.cpu_s:6.1f}"
            f"{small.anonymous_mb:10.0f} →{large.anonymous_mb:6.0f}"
            f"{small.mapped_mb:10.0f} →{large.mapped_mb:6.0f}"
        )
    small_s, large_s = totals_s
    growth_mb, stage = max((b.anonymous_mb - a.anonymous_mb, s) for s, (a, b) in pairs.items())
    time_words = f"{small_s:.0f} → {large_s:.0f} s, {large_s / small_s:.1f}×"
    # Where each job is the unit of work, the ratio is ten but for noise.
    is_linear = large_s <= 1.1 * TIMES * small_s
    is_flat = growth_mb <= MOST_GROWTH_MB
    growth_words = f"{growth_mb:.0f} MB, in {stage}"
    return [
        report("CPU time", time_words, f"{TIMES}×, within a tenth", is_linear),
        report("most growth of anonymous memory", growth_words, f"{MOST_GROWTH_MB} MB", is_flat),
    ]


def scan_config(grid, frame_px, step_px=5, **dataset):
    scan = {"name": "ptychography", "grid": grid, "frame_px": frame_px, "step_px": step_px}
    dataset |= {
        "files": {"scan": {"simulate": scan}},
        "fields": {name: {"file": "scan", "member": name} for name in ("frames", "positions")},
        "prepare": [{"patches": {"image": {"file": "scan", "member": "object"}, "size": frame_px}}],
        "split": {"by": "region", "test": 0.05, "val": 0.05},
    }
    return with_model(dataset, {"name": "ptychonn", "width": 1})


def with_model(dataset, model):
    experiment = {"dataset": "d", "model": model, "train": {"epochs": 1, "batch_size": 32}}
    return {"datasets": {"d": dataset}, "experiments": {"e": experiment}}


def samples(scratch):
    """The default config's scan, with a network so small that it hides nothing.

    The larger one is denser. A larger area would take more memory, for its stitched pictures.
    """

    def config_for(_, count):
        return scan_config([count // 56, 56], 64, step_px=5 * (3136 / count) ** 0.5)

    met = compared(scratch, "samples", 3136, config_for, "infer_e")
    project = Project(scratch / "large")
    (facts,) = (receipt["facts"] for receipt in project.receipts("shard"))
    shards_mb = sum(path.stat().st_size for path in project.task("shard").glob("*.h5")) / 1e6
    count = facts["splits"]["train"]
    read_mb = shards_mb * count / (TIMES * 3136)
    words = f"{read_mb:,.0f} of {shards_mb:,.0f} MB of shards"
    met.append(report("trained on", words, f"more than the cap, {CAP_MB:,} MB", read_mb > CAP_MB))
    # The cap bites. `preload` would not show that: RLIMIT_DATA leaves shared memory out.
    whole = {"experiments.e.train": {"batch_size": count, "micro_batch_size": 32}}
    run = finish(start(project, "train_e", over=whole))
    error = run.error if run.code else "it ran"
    words = "the same samples as one batch, under the cap"
    return [*met, report(words, error, "refused", "train e ran out of memory" in error)]


def files(scratch):
    def config_for(folder, count):
        write_pairs(folder / "data", range(count // 2))
        time.sleep(SETTLED_AFTER_S)
        dataset = {
            "files": {"all": {"path": "data"}},
            "fields": {
                name: {"file": "all", "members": f"{name}/*"} for name in ("image", "label")
            },
            "split": {"by": "random", "val": 0.02, "test": 0.02},
            "samples_per_part": 128,
        }
        return with_model(dataset, {"name": "unet", "width": 2, "depth": 1, "image_shape": 8})

    return compared(scratch, "files in a folder", 2000, config_for, "train_e")


def shards(scratch):
    def config_for(_, count):
        layout = {"samples_per_part": 4, "shards": {"compression": "zstd"}}
        config = scan_config([count // 5, 20], 16, **layout)
        config["datasets"]["d"]["split"] = {"by": "random", "val": 0.05, "test": 0.05}
        return config

    return compared(scratch, "parts, and compressed shards", 50, config_for, "train_e")


def experiments(scratch):
    """Commands of next to no work, so that the time is that of running them and of the report."""

    def config_for(_, count):
        command = "echo '{\"score\": 0.{params.n} }' > metrics.json"
        stage = {"name": "score", "command": command, "params": {"n": 0}}
        matrix = {"run.score.params.n": list(range(count))}
        return {"experiments": {"e": {"run": [stage], "matrix": matrix}}}

    return compared(scratch, "experiments", 10, config_for, "all", cores=2)


def main():
    runs = picked([samples, files, shards, experiments], __doc__)
    met = [each for run, scratch in runs for each in run(scratch)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
