"""The default AutoPhaseNN experiment at full size, and then on volumes saved as measured ones."""

import json
import os
import shutil
import tarfile

import numpy as np

from benchmarks.measuring import KEPT, measured, report
from longhaul.config.load import load_config
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from tests import volumes
from tests.project import REAL_DATA
from tests.server import Server

MEASURED = 200


def autophasenn(project):
    before = os.times()
    seconds, peak = measured(project, "infer_autophasenn")
    report("CPU seconds", f"{sum(os.times()[2:4]) - sum(before[2:4]):.0f}")
    metrics = project.metrics("autophasenn")
    report("metrics", json.dumps(metrics))
    report("stages", {r["stage"]: r["run"]["seconds"] for r in project.receipts()})
    report("peak memory", f"{peak / 1e6:.0f} MB")
    share, ratio = metrics["chi2"] / metrics["constant_chi2"], metrics["iterations"]["ratio"]
    scaled = metrics["chi2"] / metrics["scaled_constant_chi2"]
    report("χ² over that of a constant with a gain for each crystal", f"{scaled:.2f}")
    met = [
        report("seconds", f"{seconds:.0f}", "under 300", seconds < 300),
        report("χ² over the best constant's", f"{share:.2f}", "under 0.5", share < 0.5),
        report("iterations, random over predicted", f"{ratio:.2f}", "over 1", ratio > 1),
        fine_tuned(project),
    ]
    shutil.copytree(project.results, KEPT, dirs_exist_ok=True)
    return met


def measured_crystal(project):
    """The example, from its own addresses on loopback."""
    name, bragg = "measured_crystal", REAL_DATA / "bragg"
    file = f"config/examples/{name}.yaml"
    sources = load_config([project.folder / file]).datasets[name].files
    with Server() as server, tarfile.open(bragg / "Staff20-1a_S0054.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            server.serve(member.name.rpartition("/")[2], archive.extractfile(member).read())
        for path in bragg.glob("*.tif"):
            server.serve(path.name, path.read_bytes())
        over = {
            f"datasets.{name}.files.{key}.url": server.url(source.url[0].rpartition("/")[2])
            for key, source in sources.items()
        }
        seconds, peak = measured(project, f"infer_{name}", files=[file], over=over)
    shutil.copytree(project.results / name, KEPT / name, dirs_exist_ok=True)
    metrics = project.metrics(f"{name}/{name}")
    report("metrics", json.dumps(metrics))
    report("stages", {f"{r['stage']} {r['name']}": r["run"]["seconds"] for r in project.receipts()})
    report("peak memory", f"{peak / 1e6:.0f} MB")
    refined = metrics["refined"]["chi2"]
    return [
        report("seconds", f"{seconds:.0f}", "under 300", seconds < 300),
        report("χ², refined", f"{refined:.4f}", "0.025 or less", refined <= 0.025),
    ]


def fine_tuned(project):
    """Larger crystals than those of training, as photon counts with the peak off the middle."""
    source, random = (
        SimulatedCrystals(name="crystals", diameter=(0.7, 0.85), seed=1),
        np.random.default_rng(0),
    )
    for name, numbers in (("tuning", range(MEASURED)), ("unseen", range(MEASURED, MEASURED + 32))):
        magnitudes = (volumes.noisy(source.volume(number))[0] for number in numbers)
        counts = [random.poisson(np.pad(m, (5, 1)) ** 2 / 100).astype("u4") for m in magnitudes]
        np.savez_compressed(project.folder / f"{name}.npz", np.stack(counts))
    model = (
        load_config([project.folder / "config" / "config.yaml"]).experiments["autophasenn"].model
    )
    network_alone = {"datasets": ["unseen"], "refine": False, "max_misfit": 1}
    over = {
        f"datasets.{name}": {
            "files": {"scans": {"path": f"{name}.npz"}},
            "fields": {"intensity": {"file": "scans"}},
        }
        for name in ("tuning", "unseen")
    } | {
        "datasets.tuning.prepare": ["centre"],
        "datasets.tuning.split": {"by": "random", "test": 0},
        "experiments.ptychonn": None,
        "experiments.autophasenn.infer": network_alone,
        "experiments.tuned": {
            "dataset": "tuning",
            "model": model.model_dump(),
            "train": {"init_from": "autophasenn", "epochs": 5, "batch_size": 8, "lr": 2e-4},
            "infer": network_alone,
        },
        "experiments.tuned.train.schedule": "one_cycle",
    }
    measured(project, "infer_autophasenn", "infer_tuned", over=over)
    before, after = (project.metrics(f"{name}/unseen")["chi2"] for name in ("autophasenn", "tuned"))
    found = f"{before:.4f}, and {after:.4f} after fine-tuning"
    return report("χ² on unseen volumes of another kind", found, "lower after", after < before)
