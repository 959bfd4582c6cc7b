"""Folders of images and masks, and configs that read them."""

import numpy as np
from PIL import Image

from tests.planned import Planned

SHAPE = (12, 20)


def grey(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path, **options)
    return path


def write_pairs(folder, numbers):
    """Each mask is white where its image is bright, so a wrong pairing shows."""
    for number in numbers:
        save(folder / "image" / f"{number}.png", grey(number))
        save(folder / "label" / f"{number}.png", (grey(number) > 127).astype(np.uint8) * 255)


def folder_project(folder, **dataset):
    """The dataset d reads folder/data, and the experiment e trains on it."""
    dataset = {
        "files": {"all": {"path": str(folder / "data")}},
        "fields": {f: {"file": "all", "members": f"{f}/*"} for f in ("image", "label")},
        "split": {"by": "random", "val": 0, "test": 0},
    } | dataset
    model = {"name": "unet", "width": 2, "depth": 1, "image_shape": 8}
    experiment = {"dataset": "d", "model": model, "train": {"epochs": 1}}
    return Planned(folder, {"datasets": {"d": dataset}, "experiments": {"e": experiment}})


def encoded(mask):
    """Severstal's text for a boolean mask, a pixel at a time."""
    runs, number = [], 0
    for column in range(mask.shape[1]):
        for row in range(mask.shape[0]):
            number += 1
            if mask[row, column] and runs and sum(runs[-2:]) == number:
                runs[-1] += 1
            elif mask[row, column]:
                runs += [number, 1]
    return " ".join(map(str, runs))
