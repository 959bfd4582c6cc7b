"""The commands' CPU time with 200 experiments in the config and 10,000 tasks in the store.

The store holds real keys, real receipts' shapes, a lock for each task and results/, but its
trainings and inferences are stand-ins: copies of one real run's receipts over files of one byte.
"""

import hashlib
import json
import resource
import statistics
import sys
import tempfile
from contextlib import chdir
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from benchmarks.measuring import report
from longhaul.config.load import load_config
from longhaul.store.folders import Store
from longhaul.store.receipt import VERSION, read_receipt
from longhaul.store.results import Results
from longhaul.store.versions import stamp
from tests import scans
from tests.planned import plan_of
from tests.project import LONGHAUL, Project

EXPERIMENTS, VERSIONS = 200, 25
TARGET_S, ROUNDS = 5.0, 3
BYTE = {"size": 1, "sha256": hashlib.sha256(b"x").hexdigest()}


def configure(project, config, version):
    first = config["experiments"]["star"]
    experiments = {
        f"e{n}": first | {"train": first["train"] | {"seed": n, "lr": 1e-3 * (version + 1)}}
        for n in range(EXPERIMENTS)
    }
    path = project.folder / "config" / "config.yaml"
    path.write_text(yaml.safe_dump(config | {"experiments": json.loads(json.dumps(experiments))}))
    return path


def stand_in(task, like, store, model=None):
    inputs = dict(like.inputs)
    if model:
        inputs["model"] = {"identity": model.identity, "key": model.key, "digest": model.digest}
    known = {"name": task.name, "key": task.key, "identity": task.identity, "inputs": inputs}
    outputs = dict.fromkeys(like.outputs, BYTE)
    receipt = replace(like, settings=task.settings | task.layout, outputs=outputs, **known)
    folder = store.folder(task.stage, task.name, task.key)
    folder.path.mkdir()
    for name in outputs:
        (folder.path / name).write_bytes(b"x")
    folder.receipt_path.write_text(
        json.dumps(stamp("receipt", VERSION) | asdict(receipt), indent=2)
    )
    store.lock(task.key).mkdir()
    (store.lock(task.key) / "1.claim").hardlink_to(next(store.lock(like.key).glob("*.claim")))
    return receipt


def fill(project, config):
    real = {s: read_receipt(project.task(s) / "receipt.json") for s in ("train", "infer")}
    store = Store(project.store)
    for version in range(1, VERSIONS + 1):
        plan = plan_of(load_config([configure(project, config, version)]), Path("."), dry_run=True)
        for tasks in plan.experiments.values():
            model = stand_in(tasks.train, real["train"], store)
            stand_in(tasks.infer("."), real["infer"], store, model)
    store = Store(project.store)
    for tasks in plan.experiments.values():
        both = (tasks.train, tasks.infer("."))
        folders = {(".", t.key): store.folder(t.stage, t.name, t.key) for t in both}
        Results(tasks.results).publish(folders, store, lambda: None)


def cpu_s(project, *arguments, rounds=ROUNDS, **options):
    def once():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        project.run(*arguments, **options)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return statistics.median(once() for _ in range(rounds))


def main():
    met = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("scan.npz").write_bytes(scans.npz(scans.members()))
        config = scans.miniature({"path": str(Path(scratch, "scan.npz"))})
        project = Project.create(Path(scratch), config)
        project.run("infer_star")
        fill(project, config)
        tasks = len(list(project.store.glob("*/*/receipt.json")))
        empty = Project(project.folder / "empty")
        empty.folder.mkdir()
        (empty.folder / "Snakefile").touch()
        print(f"snakemake -n on an empty Snakefile: {cpu_s(empty, '-n'):.1f} s")
        for case, version in (("all done", VERSIONS), ("all changed", 0.5)):
            configure(project, config, version)
            print(f"{EXPERIMENTS} experiments, {case}; {tasks:,} tasks in the store:")
            times = {
                "snakemake -n": cpu_s(project, "-n"),
                "longhaul status": cpu_s(project, "status", program=LONGHAUL),
            }
            met += [
                report(n, f"{s:.1f} s", f"{TARGET_S} s", s < TARGET_S) for n, s in times.items()
            ]
        report("longhaul why", f"{cpu_s(project, 'why', rounds=1, program=LONGHAUL):.1f} s")
        configure(project, config, VERSIONS)
        print(f"All done, with {VERSIONS - 1} earlier versions of each to remove:")
        for command in (["verify"], ["gc", "--yes"]):
            seconds = cpu_s(project, *command, rounds=1, program=LONGHAUL)
            report(f"longhaul {' '.join(command)}", f"{seconds:.1f} s")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
