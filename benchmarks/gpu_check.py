"""`make gpu-check`: whether the built-in models train, resume and infer rightly on this GPU.

Each is trained through Snakemake, killed midway, resumed, and run on its test split. That must give
the bits of an unbroken run, and about the CPU's result. The runs that it is compared with take
place in this process, to save Snakemake's start-up. All data is simulated.
"""

import csv
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import yaml

from benchmarks import gpu_speed
from benchmarks.measuring import report
from longhaul import cpus
from longhaul.cluster.clock import Clock
from longhaul.stages.launch import Launch
from longhaul.stages.runner import run_task
from longhaul.training.devices import open_device
from longhaul.training.gpus import CUDA_ERRORS, visible_gpus
from tests.maintenance.site import Site
from tests.planned import run_jobs
from tests.project import REPOSITORY

KILLER = str(REPOSITORY / "tests" / "workflow" / "killer")
KILLED_AT_SAVE = 3  # It resumes from the second, after one step.
THREADS = min(8, cpus.available())
# Of how far the loss falls, in the first epoch and in any. With convolutions rounded as in TF32, a
# CPU's differ by 1% and 15%. A training that learns nothing differs by about all of it.
LOSSES_WITHIN = (0.1, 0.5)
MISFITS_WITHIN = 0.1
# Of an array's largest value. A few values may differ more, where a phase wraps or a class tips.
VALUES_WITHIN, SHARE_OF_VALUES = 0.02, 0.98
SOLVED = "solved"


def configured(*, is_small):
    """The shipped experiments, cut short. On a GPU, the published designs and the solver too."""
    config = yaml.safe_load((REPOSITORY / "config" / "config.yaml").read_text())
    data, experiments = config["datasets"], config["experiments"]
    scan, (side, count) = data["ptychonn"], (16, 9) if is_small else (64, 64)
    scan["files"]["scan"]["simulate"] |= {
        "grid": [12 if is_small else 24] * 2,
        "step_px": side // 8,
        "frame_px": side,
    }
    scan["prepare"][0]["patches"]["size"] = side
    scan["split"] |= {"gap_px": side // 4}
    data["autophasenn"]["files"]["crystals"]["simulate"] |= {"count": count + 4, "size": 16}
    data["autophasenn"]["prepare"] = [{"upsample": {"size": 32}}]
    data["unet"]["files"]["cells"]["simulate"] |= {"count": count + 4, "size": 2 * side}
    for name in ("autophasenn", "unet"):
        data[name]["split"] = {
            "by": "range",
            "val": [0, 2],
            "test": [2, 4],
            "train": [4, count + 4],
        }

    experiments["ptychonn"]["model"]["width"] = side // 2
    # So short a training does not fit its frames yet.
    experiments["ptychonn"]["infer"] = {"max_misfit": 1e6}
    experiments["autophasenn"]["model"] |= {"size": 32, "width": side // 8}
    experiments["autophasenn"]["infer"] = {"refine": {"volumes": 1, "cycles": 1}}
    experiments["unet"]["model"] |= {"image_shape": side, "width": side // 4}
    for experiment in experiments.values():
        experiment["train"] |= {"epochs": 2 if is_small else 4, "checkpoint_every_s": 0}
        experiment["resources"] = {"threads": THREADS}
    if not is_small:
        for name, model in (("ptychonn", {"width": 16}), ("autophasenn", {"size": 32, "width": 8})):
            published = {"name": name, "design": "published"} | model
            experiments[f"{name}_published"] = experiments[name] | {"model": published}
        solver = {"probe": {"file": "scan", "member": "probe"}, "passes": 20}
        data[SOLVED] = scan | {"prepare": [{"reconstruct": solver}, {"patches": {"size": side}}]}
    return config


class Copy(Site):
    """A project that computes on one device."""

    @classmethod
    def with_data(cls, folder, config):
        project = cls.create(folder, config)
        for name in {each["dataset"] for each in config["experiments"].values()}:
            project.make(f"shard_{name}")
        return project

    @property
    def config(self):
        return yaml.safe_load((self.folder / "config" / "config.yaml").read_text())

    @property
    def names(self):
        return list(self.config["experiments"])

    def on(self, device, name):
        copy = Copy(self.linked_copy(self.folder.with_name(name)).folder)
        copy.edit({f"experiments.{each}.train.device": device for each in copy.names})
        if solved := copy.config["datasets"].get(SOLVED):
            solved["prepare"][0]["reconstruct"]["device"] = device
            copy.edit({f"datasets.{SOLVED}.prepare": solved["prepare"]})
        return copy

    def unbroken(self):
        for name in self.names:
            self.make(f"infer_{name}")
        if SOLVED in self.config["datasets"]:
            self.make(f"prepare_{SOLVED}")
        return self

    def killed_and_resumed(self, names):
        """Returns how many trainings carried on from a step after their first."""
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [KILLER, os.getenv("PYTHONPATH")]))}
        env["KILL_AT"] = f"train */checkpoint.pt {KILLED_AT_SAVE}"
        for name in names:
            run = self.attempt(f"train_{name}", env=env)
            if run.code != -signal.SIGKILL:
                sys.exit(f"train_{name} was to be killed, but ended by itself:\n{run.output}")
        run = self.attempt(*(f"infer_{name}" for name in names))
        if run.code:
            sys.exit(run.output)
        return len(re.findall(r"Resuming after (?!0 epochs and 0 )", run.output))

    def receipt(self, stage, name):
        return next(each for each in self.receipts(stage) if each["name"] == name)

    def losses(self, name):
        rows = csv.DictReader(self.result(f"{name}/history.csv").decode().splitlines())
        return np.array([float(row["train_loss"]) for row in rows])

    def predictions(self, name):
        """The network's own outputs. What is refined or stitched from them is in groups."""
        with h5py.File(self.results / name / "predictions.h5") as file:
            arrays = {key: each for key, each in file.items() if isinstance(each, h5py.Dataset)}
            return {key: each[:].astype("f4") for key, each in arrays.items() if each.ndim > 2}

    def _run(self, plan, needs):
        run_jobs(plan, needs, lambda task, path: run_task(task, Launch(path, THREADS), Clock(), id))
        return []


def resumes_to_the_same_bits(killed, unbroken, names):
    checks = []
    for name in names:
        run = killed.receipt("train", name)["run"]
        title = f"{name}, killed and resumed on {run['device']}" + f" × {run['ranks']}" * (
            run["ranks"] > 1
        )
        if reason := run.get("nondeterministic"):
            print(f"  {name}: {reason}")
            checks.append(have_like_losses(title, killed, unbroken, name))
            continue
        files = [f"{name}/{file}" for file in ("model.pt", "last.pt", "predictions.h5")]
        differing = [file for file in files if killed.result(file) != unbroken.result(file)]
        verdict = f"other bits in {', '.join(differing)}" if differing else "the same bits"
        checks.append(report(title, verdict, met=not differing))
    return all(checks)


def have_like_losses(title, first, second, name):
    expected = second.losses(name)
    gaps = np.abs(first.losses(name) - expected) / np.ptp(expected)
    found = gaps[0], gaps.max()
    verdict = "the losses differ by {:.1%} of their fall at first, and {:.1%} at most".format(
        *found
    )
    target = "{:.0%} and {:.0%}".format(*LOSSES_WITHIN)
    return report(title, verdict, target, all(np.less_equal(found, LOSSES_WITHIN)))


def agrees_with_the_cpu(on_gpu, on_cpu):
    """Trainings drift apart, so the predictions are compared for the same weights."""
    again = on_gpu.on("cpu", f"{on_gpu.folder.name}, inferred on the cpu")
    for folder in (again.store / "infer", again.results):
        shutil.rmtree(folder)
    again.unbroken()
    checks = []
    for name in on_gpu.names:
        checks.append(have_like_losses(f"{name}, trained", on_gpu, on_cpu, name))
        found, expected = on_gpu.predictions(name), again.predictions(name)
        share = min(
            np.isclose(found[key], each, 0, VALUES_WITHIN * np.nanmax(abs(each)), True).mean()
            for key, each in expected.items()
        )
        verdict, target = f"{share:.2%} of the values agree", f"{SHARE_OF_VALUES:.0%}"
        checks.append(report(f"{name}, inferred", verdict, target, share >= SHARE_OF_VALUES))
    if SOLVED in on_gpu.config["datasets"]:
        ours, theirs = (
            p.receipt("reconstruct", SOLVED)["facts"]["misfit"] for p in (on_gpu, on_cpu)
        )
        verdict = f"a misfit of {ours:.4f} against {theirs:.4f}"
        checks.append(report("reconstruct", verdict, met=abs(ours / theirs - 1) <= MISFITS_WITHIN))
    return all(checks)


def resumes(killed, names):
    count = killed.killed_and_resumed(names)
    return report(
        "Trainings that resumed midway", f"{count} of {len(names)}", met=count == len(names)
    )


def resumes_on_two_gpus(data):
    unbroken, killed, names = data.on("cuda", "two"), data.on("cuda", "two killed"), ["ptychonn"]
    for project in (unbroken, killed):
        project.edit({"experiments.ptychonn.resources": {"gpus": 2, "threads": 1}})
    unbroken.run("infer_ptychonn")
    return resumes(killed, names) & resumes_to_the_same_bits(killed, unbroken, names)


def check(folder):
    try:
        gpus, lack = len(visible_gpus()), None
    except CUDA_ERRORS as error:
        gpus, lack = 0, str(error).strip().splitlines()[0].rstrip(".")
    place = "cuda" if gpus else "cpu"
    print(f"torch {torch.__version__}, with {gpus or 'no'} GPU{'s' * (gpus > 1)}", flush=True)
    data = Copy.with_data(folder / "data", configured(is_small=not gpus))
    # Snakemake's jobs come first, since this process keeps the GPU once it has used it.
    print("Through Snakemake", flush=True)
    checks = [resumes_on_two_gpus(data)] if gpus > 1 else []
    killed = data.on(place, "killed")
    checks.append(resumes(killed, data.names))
    unbroken = data.on(place, "unbroken").unbroken()
    checks.append(resumes_to_the_same_bits(killed, unbroken, data.names))
    if gpus:
        print("Against the CPU", flush=True)
        checks.append(agrees_with_the_cpu(unbroken, data.on("cpu", "cpu").unbroken()))
    print("Training in float32, beside plain PyTorch" + " (at toy sizes)" * (not gpus), flush=True)
    gpu_speed.compare(open_device("check", place, 0, THREADS), folder, is_small=not gpus)
    verdict = "Passed" if all(checks) else "FAILED"
    if not gpus:
        print(f"{verdict}, but ONLY THE CPU WAS CHECKED. No GPU can be used: {lack}.")
    else:
        print(f"{verdict}.{' NCCL was not checked, which takes two GPUs.' * (gpus == 1)}")
    return all(checks)


if __name__ == "__main__":
    began_s = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        has_passed = check(Path(scratch))
    print(f"It took {time.monotonic() - began_s:.0f} s.")
    sys.exit(not has_passed)
