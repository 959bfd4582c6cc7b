"""Tiny studies, one for each model and each kind of source, that run in a second or two.

Each has the dataset `d`, and most the experiment `e`. Their files are made by `furnish`, which also
gives the values of the words that start with $.
"""

import copy
import hashlib
import io
import json
import re
import shutil
import subprocess
from string import Template

import numpy as np

from longhaul.config.layers import layer_of
from longhaul.config.load import config_of
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from tests import scans
from tests.planned import Planned

OWN = """
import numpy as np
from torch import nn

def lines(gain=1):
    return [(slope * np.arange(6.0), gain * slope) for slope in np.linspace(-1, 1, 16)]

def noisy(values, rng, gain=1):
    return values + rng.normal(size=values.shape).astype(values.dtype)

def other(*values, gain=1):
    return values

class Net(nn.Sequential):
    def __init__(self, gain=1):
        super().__init__(nn.Linear(6, 4), nn.Dropout(0.2), nn.Linear(4, 1))
"""
STAGE = {
    "name": "s",
    "command": "cat {code}/*.txt > out.txt; echo {params.word} $MOOD >> out.txt",
    "params": {"word": "a"},
    "env": {"MOOD": "a"},
    "code": ["tool.txt"],
    "git": {"url": "repository", "commit": "$commit"},
}
TRAIN = {"epochs": 2, "batch_size": 4}
SPLIT = {"by": "range", "train": [0, 6], "val": [6, 8], "test": [8, 12]}
CELLS = {
    "files": {"f": {"simulate": {"name": "cells", "count": 12, "size": 24}}},
    "fields": {name: {"file": "f", "members": f"{name}/*"} for name in ("image", "label")},
    "split": SPLIT,
    "samples_per_part": 4,
}


def study_of(dataset, /, **experiment):
    experiments = {"e": {"dataset": "d"} | experiment} if experiment else {}
    return {"datasets": {"d": dataset}, "experiments": experiments}


STUDIES = {
    "scan": study_of(
        {
            "files": {"f": {"url": "$server/scan.npz", "sha256": "$scan_sha256"}},
            "fields": {
                "frames": {"file": "f", "member": "data"},
                "positions": {"file": "f", "member": "scan"},
            },
            "prepare": [
                {"step": "fftshift"},
                # With a raised limit, so rough a fit is not diagnosed.
                {
                    "step": "reconstruct",
                    "probe": {"file": "f", "member": "probe"},
                    "passes": 3,
                    "max_misfit": 0.95,
                },
                {"step": "patches", "size": 8},
                {"step": "synthesise", "count": 8},
            ],
            "split": {"by": "region", "test": 0.4, "val": 0.3},
            "samples_per_part": 16,
        },
        model={"name": "ptychonn", "width": 2},
        train=TRAIN | {"batch_size": 16},
        infer={"datasets": ["later"], "max_misfit": 8},
    ),
    "crystals": study_of(
        {
            "files": {"f": {"url": "$server/list.txt", "list": True}},
            "fields": {"diffraction": {"file": "f", "members": "*"}},
            "prepare": [{"step": "upsample", "size": 32}],
            "split": SPLIT,
            "samples_per_part": 4,
        },
        model={"name": "autophasenn", "design": "compact", "size": 32, "width": 2},
        train=TRAIN,
        infer={"refine": {"er": 2, "hio": 2, "cycles": 1, "random_start": True}},
    ),
    "cells": study_of(
        CELLS,
        model={"name": "unet", "width": 2, "depth": 1, "image_shape": 16, "num_classes": 3},
        train=TRAIN,
    ),
    "own": study_of(
        {"python": {"name": "own.py:lines"}, "split": SPLIT, "samples_per_part": 4},
        model={"name": "own.py:Net"},
        train=TRAIN | {"micro_batch_size": 2},
        while_loading=[{"step": "own.py:noisy", "field": "input"}],
        run=[STAGE],
    ),
    "reference": study_of({"reference": {"url": "$server/export", "sha256": "$reference_sha256"}}),
    "dataset_stage": study_of({"run": [STAGE]}),
    "commands": study_of(
        {"files": {"f": {"path": "scan.npz"}}},
        run=[STAGE | {"command": [STAGE["command"], "wc -c < {files.f} > size.txt"]}],
    ),
    "sabath": study_of({"sabath": {"manifest": "data.json"}}, sabath={"manifest": "model.json"}),
}
STUDIES["scan"]["datasets"]["later"] = {"files": {"f": {"path": "copy/scan.npz"}}}
MODEL_MANIFEST = {
    "name": "m",
    "git": {"origin": "repository"},
    "env_vars": {"MOOD": "a"},
    "run": {"d": "cat {source}/*.txt {dataset.main} > out.txt", "other": "ls {source} {dataset}"},
}


def furnish(folder, server):
    """`copy/` has the same files by other paths, and the server has them under mirror/ too."""
    for seed, name in enumerate(("scan.npz", "later.npz")):
        arrays = scans.members(seed=seed, grid=(8, 6), frame_px=16)
        (folder / name).write_bytes(scans.npz(arrays))
    (folder / "own.py").write_text(OWN)
    (folder / "tool.txt").write_text("a tool\n")
    for name, seed in (("export", 0), ("other_export", 1)):
        exporting = Planned(folder / f"{name}ing", study_of(CELLS))
        exporting.run("export", "d", {"datasets.d.files.f.simulate.seed": seed})
        (exporting.folder / "results" / "d.export").rename(folder / name)
        shutil.rmtree(exporting.folder)
    for name, file in (("data", "scan.npz"), ("other_data", "other.npz")):
        manifest = {"name": "d", "fragments": [{"url": server.url(file)}]}
        (folder / f"{name}.json").write_text(json.dumps(manifest))
    (folder / "model.json").write_text(json.dumps(MODEL_MANIFEST))
    (folder / "other_model.json").write_text(json.dumps(MODEL_MANIFEST | {"env_vars": {}}))
    words = {"server": server.base, "commit": _repository(folder / "repository")}
    shutil.copytree(folder, folder / "copy", ignore=shutil.ignore_patterns("copy"))

    for path in (folder / "scan.npz", *folder.glob("export/*")):
        for place in ("", "mirror/"):
            server.serve(f"{place}{path.relative_to(folder)}", path.read_bytes())
    server.serve("list.txt", "\n".join(_served_crystals(server)).encode())
    for name, file in (("scan", "scan.npz"), ("reference", "export/reference.json")):
        content = (folder / file).read_bytes()
        words |= {f"{name}_size": len(content), f"{name}_mirror": server.url(f"mirror/{file}")}
        for kind in ("md5", "sha1", "sha256"):
            words[f"{name}_{kind}"] = hashlib.new(kind, content).hexdigest()
    return words


def _served_crystals(server):
    crystals = SimulatedCrystals(name="crystals", size=16)
    for number in range(12):
        np.save(stream := io.BytesIO(), crystals.volume(number))
        yield server.serve(f"{number}.npy", stream.getvalue())


def _repository(folder):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *who, *words], cwd=folder, text=True)

    folder.mkdir()
    (folder / "kept.txt").write_text("in git\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"], ["branch", "other"]):
        git(*words)
    return git("rev-parse", "HEAD").strip()


def put(values, key, value, of=None):
    """Groups and lists on the way are made if they are missing."""
    *path, last = re.findall(r"([\w*]+)(\[\])?(?:\((\w+)\))?", key)
    for depth, (name, is_list, kind) in enumerate(path):
        name = name if name != "*" else of if depth == 1 and of else next(iter(values))
        values = values.setdefault(name, [{}] if is_list else {})
        if is_list:
            values = next((step for step in values if step.get("step") == kind), values[-1])
    values[last[0] if last[0] != "*" else next(iter(values))] = copy.deepcopy(value)


def config_with(study, cases, *, changed=True):
    # By way of JSON, so that no two places share a group.
    values = json.loads(json.dumps(STUDIES[study]))
    for case in cases:
        for key, value in case.given.items():
            put(values, key, json.loads(json.dumps(value)), case.of)
    for case in cases if changed else ():
        put(values, case.key, case.value, case.of)
    return values


class Site:
    """A folder with the studies' files. Their paths are relative, so it must be the current one."""

    def __init__(self, folder, server):
        self.folder, self._words = folder, furnish(folder, server)

    def filled(self, values):
        return json.loads(Template(json.dumps(values)).safe_substitute(self._words))

    def config(self, values):
        return config_of([layer_of("study", self.filled(values))])
