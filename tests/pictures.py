"""Folders of images and masks, and configs that read them."""

import struct
import zlib

import numpy as np
from PIL import Image

from tests.planned import Planned

SHAPE = (12, 20)


def grey(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def deep_png(bands):
    """Of 16 bits, which Pillow writes only in grey. `bands` is (2 to 4, H, W)."""
    rows = np.moveaxis(bands, 0, -1).astype(">u2")
    header = struct.pack(">IIBB3x", *bands.shape[:0:-1], 16, {2: 4, 3: 2, 4: 6}[len(bands)])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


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
