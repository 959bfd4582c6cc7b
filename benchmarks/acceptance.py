"""The shipped configs at full size, each in a fresh project, against their targets."""

import json
import os
import shutil
import subprocess
import sys

from benchmarks import crystals, first_run, lists, segmentation
from benchmarks.measuring import KEPT, measured, picked, report
from tests import scans
from tests.cluster.slurm import Cluster, obstacle
from tests.project import REAL_DATA, REPOSITORY, Project
from tests.server import Server


def scored(project, name, seconds, limit_s, least):
    shutil.copytree(project.results / name, KEPT / name, dirs_exist_ok=True)
    metrics = project.metrics(name)
    report("metrics", json.dumps(metrics))
    report("stages", {f"{r['stage']} {r['name']}": r["run"]["seconds"] for r in project.receipts()})
    correlation = metrics["phase_correlation"]
    return [
        report("seconds", f"{seconds:.0f}", f"under {limit_s}", seconds < limit_s),
        report("phase_correlation", f"{correlation:.3f}", f"{least} or more", correlation >= least),
    ]


def default(project):
    seconds, _ = measured(project, "infer_ptychonn")
    return scored(project, "ptychonn", seconds, 180, 0.9)


def of_the_star(project, name, least):
    scan = (REAL_DATA / "ptychography" / "siemens-star-small.npz.bz2").read_bytes()
    with Server() as server:
        over = {f"datasets.{name}.files.scan.url": server.serve("scan.npz.bz2", scan)}
        files = [f"config/examples/{name}.yaml"]
        seconds, _ = measured(project, f"infer_{name}", files=files, over=over)
    return scored(project, name, seconds, 900, least)


def siemens_star(project):
    return of_the_star(project, "siemens_star", 0.95)


def star_from_probe(project):
    met = of_the_star(project, "star_from_probe", 0.92)
    refined = project.metrics("star_from_probe")["refined"]["phase_correlation"]
    return [*met, report("refined", f"{refined:.3f}", "0.97 or more", refined >= 0.97)]


def published(project):
    """On generated files of the paper's layout and size. It needs 12 GB of disk."""
    name, files = "ptychonn_published", ["config/examples/ptychonn_published.yaml"]
    over = {f"experiments.{name}.train.epochs": 1, f"experiments.{name}.model.width": 4}
    with Server() as server:
        for file, path in scans.write_published_layout(project.folder, lines=161).items():
            url = server.serve(path.name, path.read_bytes())
            over[f"datasets.{name}.files.{file}"] = {"url": url, "sha256": None, "size": None}
            path.unlink()
        seconds, peak = measured(project, f"shard_{name}", files=files, over=over)
    member = next(project.store.rglob("arr_0.npy")).stat().st_size
    splits = project.receipts("shard")[0]["facts"]["splits"]
    report("download to shards", f"{seconds:.0f} s, for a member of {member / 1e9:.2f} GB")
    seconds, _ = measured(project, f"infer_{name}", files=files, over=over)
    report("one epoch at width 4, and inference", f"{seconds:.0f} s")
    papers = {"train": 15295, "val": 805, "test": 3600}
    return [
        report("peak memory to the shards", f"{peak / 1e6:.0f} MB", "under 1,000", peak < 1e9),
        report("splits", splits, "the paper's", splits == papers),
    ]


def conda(project):
    """Builds envs/cpu.yaml, and runs every job in it: the training on SLURM, the rest here."""
    if not shutil.which("conda"):
        return [report("conda", "is not on PATH", "installed", met=False)]
    if reason := obstacle():
        return [report("cluster", reason, "running", met=False)]
    over = {"experiments.ptychonn.train.epochs": 1, "experiments.autophasenn": None}
    over["experiments.unet"] = None
    seconds, _ = measured(project, "shard_ptychonn", "--sdm", "conda", over=over)
    with Cluster() as slurm:
        on_slurm = ("--profile", "slurm", "train_ptychonn", "--sdm", "conda")
        seconds += measured(project, *on_slurm, over=over, env=slurm.env)[0]
    seconds += measured(project, "all", "--sdm", "conda", over=over)[0]
    run = project.receipts("train")[0]["run"]
    (python,) = {path.resolve() for path in project.folder.glob(".snakemake/conda/*/bin/python")}
    found = f"Python {run['python']}, torch {run['torch']}, after {seconds:.0f} s"
    is_theirs = run["python"].startswith(python.name.removeprefix("python"))
    return [report("trained with", found, f"the environment's {python.name}", is_theirs)]


def passes(*selection):
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", "3", "--dist", "worksteal", *selection]
    code = subprocess.run(pytest, cwd=REPOSITORY, env=os.environ | {"CI": "true"}).returncode
    return [report("pytest's exit code", code, "0", code == 0)]


def cluster(_):
    """Every test on SLURM, those that wait out whole allocations too."""
    if reason := obstacle():
        return [report("cluster", reason, "running", met=False)]
    return passes("-m", "", "tests/cluster")


def crashes(_):
    """Hundreds of kills, and a full disk."""
    return passes("-s", "-n", "0", "-m", "acceptance", "tests/crash")


def scenarios(_):
    """The other tests that are too long for `make test`. Those that need SLURM skip without it."""
    ignored = ("--ignore", "tests/cluster", "--ignore", "tests/crash")
    tutorial = ("-k", "local", "tests/cluster/test_tutorial.py")
    return passes("-m", "acceptance", *ignored) + passes("-m", "acceptance", *tutorial)


def main():
    shipped = (default, crystals.autophasenn, siemens_star, star_from_probe, published)
    shipped += (crystals.measured_crystal,)
    shipped += (segmentation.unet, segmentation.membrane, first_run.fresh_clone)
    met = []
    for run, scratch in picked(
        (*shipped, *lists.RUNS, conda, cluster, crashes, scenarios), __doc__
    ):
        met += run(Project.create(scratch))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
