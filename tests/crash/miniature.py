"""One small project with a job of every kind, and what of its files must never vary."""

import csv
import hashlib
import io
import json
import re
import subprocess
import tarfile

from longhaul.registry import stages
from tests import scans, volumes
from tests.planned import Planned
from tests.project import Project

TARGETS = ("all", "export_star", "download_listed", "download_taken", "decompress_simulated")
# A join takes two datasets and a model more, so test_several_datasets.py stops that.
KINDS = (
    *(stage for stage in stages() if stage != "join"),
    "list",
    "git",
    "reference",
    "publish",
    "report",
)
AWKWARD_PROJECT, AWKWARD_STORE = 'Zoë\'s "new" project', 'it\'s a "store" {x} [a-z]* $HOME; -n'

# Saves, and asks to be run again, until it has been through three steps.
STEPS = """
read -r done < "$1/state" || done=0
if [ "$done" -ge 3 ]; then echo "$done steps on $(cat version)" > steps; exit; fi
echo $((done + 1)) > "$1/next" && mv "$1/next" "$1/state" && exit 75
"""


def served_config(server, folder):
    """`folder` gets what the config reads from this machine."""
    scan = scans.packed(scans.members())
    source = {"url": server.serve("scan.npz.bz2", scan), "sha256": hashlib.sha256(scan).hexdigest()}
    config = scans.miniature(source)
    config["datasets"]["star"] |= {
        "prepare": scans.steps(count=16),
        "shards": {"compression": "gzip", "samples_per_shard": 100},
    }
    config["experiments"]["star"]["train"] |= {"epochs": 2, "batch_size": 32}
    config["experiments"]["star"]["train"]["checkpoint_every_s"] = 0

    files = [volumes.saved(volumes.diffraction(number, 4)) for number in range(10)]
    listing = "".join(server.serve(f"{n}.npy", file) + "\n" for n, file in enumerate(files))
    (folder / "list.txt").write_text(listing)
    listed = {
        "files": {"all": {"path": str(folder / "list.txt"), "list": True, "connections": 2}},
        "fields": {"diffraction": {"file": "all", "members": "*"}},
        "split": {"by": "range", "train": [0, 10]},
        "samples_per_part": 4,
    }
    Planned(folder / "exporter", {"datasets": {"d": listed}}).run("export", "d")
    for path in (folder / "exporter" / "results" / "d.export").iterdir():
        server.serve(f"export/{path.name}", path.read_bytes())

    simulations = {
        "scan": {"name": "ptychography", "grid": [12, 12], "step_px": 1, "frame_px": 8},
        "cells": {"name": "cells", "count": 3, "size": 32},
    }
    config["datasets"] |= {
        "listed": listed,
        "taken": {"reference": {"url": server.url("export/")}},
        "simulated": {
            "files": {name: {"simulate": each} for name, each in simulations.items()},
            "fields": {"frames": {"file": "scan", "member": "frames"}},
        },
    }
    (folder / "steps.sh").write_text(STEPS)
    stage = {
        "name": "steps",
        "git": str(_repository(folder / "repository")),
        "code": [str(folder / "steps.sh")],
        "command": [
            "cp {code}/version version; mkdir deep; echo once >> deep/er",
            "bash {code}/steps.sh {checkpoints}",
        ],
        "success": [{"exists": "steps"}, {"sh": "grep -q '3 steps on one' steps"}],
    }
    config["experiments"]["own"] = {"run": [stage]}
    return config


def _repository(folder):
    folder.mkdir()
    (folder / "version").write_text("one")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "one"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return folder


def project_in(folder, config, name=AWKWARD_PROJECT, store=AWKWARD_STORE):
    project = Project.create(folder / name, config | {"store": str(folder / store)})
    project.store = folder / store
    return project


def kind_of(receipt):
    if receipt["stage"] != "download":
        return receipt["stage"]
    marks = [*receipt["inputs"], *receipt["settings"]]
    return next((kind for kind in ("list", "git", "reference") if kind in marks), "download")


def essence(path):
    """A file's sha256; or, of one that holds times, the rest."""
    content = path.read_bytes()
    if path.name == "history.csv":
        return [row | {"seconds": None} for row in csv.DictReader(content.decode().splitlines())]
    if path.name == "reference.json":
        # The last two count what the attempt that finished had left to do.
        varying = ("finished", "parts_made", "fetched")
        return json.loads(content, object_hook=lambda group: group | dict.fromkeys(varying))
    if path.name == "checkout.tar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            files = [each for each in archive if each.isfile() and ".git/" not in each.name]
            return {each.name: archive.extractfile(each).read() for each in files}
    if path.name == "report.html":
        pictures = b"".join(re.findall(rb"data:image/[^\"']*", content))
        return hashlib.sha256(pictures).hexdigest(), content.rstrip()[-7:]
    if path.name == "timings.csv":
        return content.partition(b"\n")[0], content[-1:]
    if path.parent.name == "mlperf.logs":
        events = [json.loads(line.partition(b" ")[2]) for line in content.splitlines()]
        scores = [each for each in events if each["key"] in ("result", "eval_error")]
        return [(each["value"], each["metadata"]) for each in scores]
    return hashlib.sha256(content).hexdigest()


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def is_hidden(name):
    return name.rpartition("/")[2].startswith(".")
