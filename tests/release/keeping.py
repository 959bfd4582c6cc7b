"""`python -m tests.release.keeping` keeps what later versions must open and run, in three archives.

- A PtychoNN project, with each kind of shard and of model, and what this version reads from them.
- A UNet project. Like the first, it has a finished and a stopped training.
- The manual's pages and the shipped configs.
"""

import csv
import json
import shutil
import socket
import tarfile
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy import sparse

from longhaul import SNAKEFILE, __version__, registry
from longhaul.config.models import ModelChoice
from longhaul.importing import import_object
from longhaul.loader import Loader
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset, write
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.model import weights_of
from tests import pictures, scans
from tests.maintenance.site import Site
from tests.manual.pages import PAGE_PATTERNS
from tests.project import REPOSITORY, Project

KEPT = Path(__file__).with_name("kept")
RELEASES = ["0.1.0"]
PROJECT = ("config/config.yaml", "store", "results", "known.json")
CODECS = ("none", "zstd", "gzip", "lzf")
STEPS_BEFORE_THE_STOP = 5
CRYSTAL = {"name": "autophasenn", "size": 32}
MODELS = {
    "ptychonn_fast": ({"name": "ptychonn"}, "frames", (16, 16)),
    "ptychonn_published": ({"name": "ptychonn", "design": "published"}, "frames", (16, 16)),
    "autophasenn_published": (CRYSTAL, "magnitude", (32,) * 3),
    "autophasenn_compact": (CRYSTAL | {"design": "compact"}, "magnitude", (32,) * 3),
    "unet": ({"name": "unet", "depth": 1, "image_shape": 8}, "image", (8, 8)),
}


def samples():
    return [
        {
            "dense": np.arange(6, dtype="uint16").reshape(2, 3) + n,
            "scalar": n * 1j,
            "ragged": np.full((n, 2), n, "float32"),
            "sparse": sparse.eye_array(n + 1),
            "text": "é" * n,
        }
        for n in range(7)
    ]


def shuffled(folder):
    return Loader(Dataset(folder / "shards" / "none"), 2, fields=["scalar"], shuffle=True, seed=3)


def predictions(path):
    """Some values of each output, for inputs that need no random generator."""
    model = load_model(path)
    shape = (2, *(model.origin.raw_frame_shape or next(iter(model.shapes.values()))))
    outputs = model.predict((np.arange(np.prod(shape)) * 37 % 101).reshape(shape))
    return [each.ravel()[:: each.size // 50 | 1].astype(float).tolist() for each in outputs]


def losses(site, experiment):
    rows = csv.DictReader(site.result(f"{experiment}/history.csv").decode().splitlines())
    return [[float(row["train_loss"]), float(row["val_loss"])] for row in rows]


def _make_store(folder, config):
    """Returns the losses that the stopped training has when it is not stopped."""
    ((name, finished),) = config["experiments"].items()
    config["experiments"]["stopped"] = finished | {
        "train": finished["train"] | {"seed": 1, "checkpoint_every_s": 0}
    }
    conditions = [{"exists": "rows.txt"}]
    finished["run"] = [
        {"name": "rows", "command": "wc -l < {history} > rows.txt", "success": conditions}
    ]
    site = Site(Project.create(folder, config).folder)
    for verb in ("infer", "run", "export"):
        site.make(f"{verb}_{name}")

    save, saves = Checkpoints.save, count()

    def save_and_stop(*arguments):
        save(*arguments)
        if next(saves) == STEPS_BEFORE_THE_STOP:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop), suppress(KeyboardInterrupt):
        site.make("train_stopped")
    unbroken = site.linked_copy(folder.with_name("unbroken"))
    shutil.rmtree(unbroken.task("train", "stopped"))
    unbroken.make("train_stopped")
    return losses(unbroken, "stopped")


def _make_models(folder):
    folder.mkdir()
    torch.manual_seed(0)
    for name, (given, field, shape) in MODELS.items():
        settings = ModelChoice.model_validate({"model": given | {"width": 2}}).model
        network = import_object(registry.model(settings.name).build)(settings, {field: shape})
        model = TrainedModel(settings, {field: shape}, Origin(grid=(1,)), 1, weights_of(network))
        save_model(folder / f"{name}.pt", model, lambda: None)


def _make_ptychonn(folder):
    (folder / "scan.npz.bz2").write_bytes(scans.packed(scans.members(grid=(12, 6), frame_px=16)))
    config = scans.miniature({"path": "scan.npz.bz2"})
    config["datasets"]["star"] |= {"prepare": scans.steps(count=16, size=8), "samples_per_part": 48}
    known = {"stopped": _make_store(folder, config)}
    _make_models(folder / "models")
    for codec in CODECS:
        options = {"compression": None if codec == "none" else codec, "splits": {"odd": [1, 3, 5]}}
        write(folder / "shards" / codec, samples(), shards=2, progress=False, **options)
    models = [*folder.glob("models/*.pt"), folder / "results/star/model.pt"]
    known["models"] = {str(path.relative_to(folder)): predictions(path) for path in models}
    batches = (loader := shuffled(folder)).until(2)
    next(batches)
    known["loader"] = loader.state_dict()
    known["order"] = [batch["scalar"].imag.tolist() for batch in batches]
    (folder / "known.json").write_text(json.dumps(known))
    return (*PROJECT, "scan.npz.bz2", "shards", "models")


def _make_unet(folder):
    images = pictures.grey(0, (20, 8, 8))
    (folder / "cells.npz.bz2").write_bytes(scans.packed({"image": images, "label": images > 170}))
    dataset = {
        "files": {"all": {"path": "cells.npz.bz2"}},
        "fields": {name: {"file": "all", "member": name} for name in ("image", "label")},
        "split": {"by": "random", "val": 0.2, "test": 0.2},
        "samples_per_part": 12,
    }
    experiment = {
        "dataset": "cells",
        "model": MODELS["unet"][0] | {"width": 2},
        "train": {"epochs": 3, "batch_size": 4, "lr": 1e-2},
        "resources": {"threads": 1},
    }
    config = {"datasets": {"cells": dataset}, "experiments": {"cells": experiment}}
    (folder / "known.json").write_text(json.dumps({"stopped": _make_store(folder, config)}))
    return (*PROJECT, "cells.npz.bz2")


def _copy_manual(folder):
    root = Path(SNAKEFILE).parent
    patterns = (*PAGE_PATTERNS, "config/**/*.yaml")
    names = sorted(path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, folder / name)
    return names


def _forget_this_machine(folder):
    names = {str(folder): "/project", str(REPOSITORY): "/longhaul"}
    names |= {f'"{socket.gethostname()}"': '"node"', f"@{socket.gethostname()} ": "@node "}
    for log in folder.rglob("log.txt"):
        log.unlink()
    for path in [*folder.rglob("*.json"), *folder.rglob("*.claim")]:
        text = path.read_text()
        for ours, neutral in names.items():
            text = text.replace(ours, neutral)
        if text != path.read_text():
            path.chmod(0o644)
            path.write_text(text)


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def _keep(archive, make):
    """`make` fills a folder, and returns the names in it that are to be kept."""
    with tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch, "project")).mkdir()
        names = make(project)
        _forget_this_machine(project)
        with tarfile.open(archive, "w:xz") as tar:
            for name in names:
                tar.add(project / name, name, filter=_anonymous)


def unpack(name, folder):
    with tarfile.open(KEPT / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


if __name__ == "__main__":
    for suffix, make in {"": _make_ptychonn, "-unet": _make_unet, "-manual": _copy_manual}.items():
        if (archive := KEPT / f"{__version__}{suffix}.tar.xz").exists():
            print(f"{archive} is a release's, and stays. For a new one, raise the version.")
        else:
            _keep(archive, make)
