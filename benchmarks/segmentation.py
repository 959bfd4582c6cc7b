"""The default UNet experiment and the membrane example, at full size."""

import json
import shutil

import h5py
import numpy as np
from PIL import Image

from benchmarks.measuring import KEPT, measured, report
from tests.project import REAL_DATA

MEMBRANE = REAL_DATA / "membrane"


def scored(project, name, limit_s, least, **options):
    seconds, peak = measured(project, f"infer_{name}", **options)
    shutil.copytree(project.results / name, KEPT / name, dirs_exist_ok=True)
    metrics = project.metrics(name)
    report("metrics", json.dumps(metrics))
    report("stages", {r["stage"]: r["run"]["seconds"] for r in project.receipts()})
    report("peak memory", f"{peak / 1e6:.0f} MB")
    return [
        report("seconds", f"{seconds:.0f}", f"under {limit_s}", seconds < limit_s),
        report("Dice", f"{metrics['dice']:.3f}", f"{least} or more", metrics["dice"] >= least),
    ]


def unet(project):
    return scored(project, "unet", 120, 0.85)


def membrane(project):
    """Scored again from the masks' own files, beside the best grey level of the other slices."""
    over = {"datasets.membrane.files.slices.path": str(MEMBRANE)}
    met = scored(project, "membrane", 600, 0.75, files=["config/examples/membrane.yaml"], over=over)
    images, masks = (
        np.array([Image.open(MEMBRANE / field / f"{number}.png") for number in range(30)])
        for field in ("image", "label")
    )
    level = max(range(256), key=lambda level: dice(images[:24] < level, masks[:24] == 0))
    report("Dice of a threshold", f"{dice(images[24:] < level, masks[24:] == 0):.3f}")
    with h5py.File(project.results / "membrane" / "predictions.h5") as file:
        again = dice(file["classes"][:] == 1, masks[24:] == 0)
    is_same = np.isclose(again, project.metrics("membrane")["dice"])
    return [*met, report("Dice of the black pixels", f"{again:.3f}", "the same", is_same)]


def dice(found, truth):
    count = np.count_nonzero
    return 2 * count(found & truth) / (count(found) + count(truth))
