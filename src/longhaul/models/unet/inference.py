"""UNet inference on images of any size: writes the masks, the scores and a figure."""

import bisect
import logging
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.request import FIGURE, METRICS, PREDICTIONS, Request
from longhaul.models.resumable_batches import Arrays, Computed
from longhaul.models.unet.inputs import class_indices, normalised, one_sample
from longhaul.models.unet.network import CLASSES, UNet, blank_outputs, channels_of
from longhaul.models.unet.scoring import foreground_mean, overlaps, pixel_counts, summary
from longhaul.models.unet.settings import IGNORED, TiledInference
from longhaul.models.unet.tiles import Tiling
from longhaul.prepare.samples import IMAGE, LABEL, MEMBER
from longhaul.prepare.segmentation import member_names
from longhaul.report.overlay import Overlay, draw_overlays
from longhaul.shards import Dataset
from longhaul.store.versions import stamp

log = logging.getLogger(__name__)

VERSION = 1


def infer(request: Request[TiledInference]) -> list[Path]:
    """Write the results into the request's folder, and return their paths."""
    assert isinstance(request.network, UNet)
    split, samples = request.to_score[0]
    images = _Images(request, request.network, samples)
    tiles = images.classified()

    names = (PREDICTIONS, METRICS, FIGURE)
    predictions, metrics_file, figure = paths = [request.folder / name for name in names]
    with request.hdf5(predictions) as file:
        counts = _store(file, images, tiles)
        if not counts.any():
            raise LonghaulError(
                f"datasets.{request.dataset} has no labelled pixel in its {split} images: all hold "
                "model.ignore_label. Check the masks, or change the split."
            )
        overlays = [
            Overlay(title, images.raw(row), _classes(file, row), images.truth(row), IGNORED)
            for row, title in _shown(images, counts).items()
        ]

    metrics = summary(counts.sum(0), has_masks=images.has_masks)
    warnings = request.warned(_warnings(split, metrics))
    metrics |= {"images": len(counts), "split": split, "warnings": warnings}
    record = metrics | stamp("segmentation-metrics", VERSION)
    durable.write_json(metrics_file, record, request.guard)
    caption = f"{len(counts):,} image{'s' * (len(counts) > 1)} ({split})"
    if metrics["dice"] is not None:
        caption += f": Dice {metrics['dice']:.3f}, IoU {metrics['iou']:.3f}"
    log.info("%s.", caption)

    with durable.replacing(figure, request.guard) as aside:
        draw_overlays(aside, overlays, request.network.settings.num_classes, caption)
    return paths


class _Images:
    """The samples to segment. One is in memory at a time."""

    def __init__(self, request: Request[TiledInference], network: UNet, samples: Dataset) -> None:
        self._request, self._network, self.samples = request, network, samples
        self.num_classes, self.has_masks = network.settings.num_classes, LABEL in samples.fields
        shape = samples.fields[IMAGE].shape
        if channels_of(shape) != network.channels:
            raise LonghaulError(
                f"datasets.{request.dataset} has images of {channels_of(shape)} channels, and "
                f"experiments.{request.experiment} was trained on {network.channels}. Save them "
                f"alike, or set channels in its field {IMAGE}."
            )
        self.is_ragged = None in shape
        tile, overlap = network.settings.image_shape, request.settings.overlap
        tiling = cache(lambda size: Tiling(size, tile, overlap))
        sizes = self._sizes() if self.is_ragged else [shape[-2:]] * len(samples)
        self.tilings: list[Tiling] = [tiling(size) for size in sizes]
        self._first_tiles = list(accumulate(map(len, self.tilings), initial=0))
        self.names = [f"sample {index}" for index in samples.indices]
        if MEMBER in samples.fields:
            self.names = member_names(samples.read(slice(None), [MEMBER]))

    def raw(self, row: int) -> NDArray[Any]:
        """One image before normalisation, as (C, H, W)."""
        image: NDArray[Any] = self.samples.read([row], [IMAGE])[IMAGE][0]
        return image.reshape(-1, *image.shape[-2:])

    def truth(self, row: int) -> NDArray[np.uint8] | None:
        if not self.has_masks:
            return None
        batch = self.samples.read([row], [f for f in (LABEL, MEMBER) if f in self.samples.fields])
        ignored = self._network.settings.ignore_label
        return np.asarray(class_indices(one_sample(batch, 0), self.num_classes, ignored)[0])

    def place(self, tile: int) -> tuple[int, int]:
        """Returns a tile's image, and the tile's index within that image."""
        row = bisect.bisect(self._first_tiles, tile) - 1
        return row, tile - self._first_tiles[row]

    def classified(self) -> Computed:
        """Classifies every tile. Progress is saved by tile, so preemption loses little work."""

        @lru_cache(1)
        def image(row: int) -> NDArray[np.float32]:
            self.truth(row)  # A bad mask ends the job now, and not after the last image.
            return normalised(self.raw(row)[None], self._network.settings.normalise)

        def classify(rows: slice) -> Arrays:
            places = map(self.place, range(rows.start, rows.stop))
            tiles = [self.tilings[row].cut(image(row), number) for row, number in places]
            return self._network.classify(np.concatenate(tiles))

        count, batch_size = self._first_tiles[-1], self._request.settings.batch_size
        return self._request.batches.compute("tiles", count, batch_size, classify)

    def _sizes(self) -> list[tuple[int, ...]]:
        def size(rows: slice) -> Arrays:
            return {"size": np.array([self.raw(rows.start).shape[1:]])}

        sizes = self._request.batches.compute("sizes", len(self.samples), 1, size)
        return [tuple(each) for each in sizes.read(slice(0, len(sizes)))["size"].tolist()]


def _stitched(tiles: Computed, images: _Images) -> Iterator[Arrays]:
    """Each image's outputs, in order."""
    for rows, piece in tiles.pieces():
        for within, (row, number) in enumerate(map(images.place, range(rows.start, rows.stop))):
            tiling = images.tilings[row]
            if number == 0:
                whole = blank_outputs(tiling.shape)
            for name, values in whole.items():
                tiling.paste(piece[name][within], number, values)
            if number == len(tiling) - 1:
                yield whole


def _store(file: h5py.File, images: _Images, tiles: Computed) -> NDArray[np.int64]:
    """Write the predictions, and return each image's pixel counts."""
    file.attrs.update(stamp("segmentation-predictions", VERSION))
    file["index"] = images.samples.indices
    file["name"] = np.array(images.names, h5py.string_dtype())
    counts = []
    for row, outputs in enumerate(_stitched(tiles, images)):
        for name, values in outputs.items():
            if images.is_ragged:
                file[f"{name}/{row}"] = values
            else:
                shape = (len(images.samples), *values.shape)
                file.require_dataset(name, shape, values.dtype)[row] = values
        counts.append(pixel_counts(outputs[CLASSES], images.truth(row), images.num_classes))
    if images.has_masks:
        file.update(overlaps(np.array(counts)))
    return np.array(counts)


def _classes(file: h5py.File, row: int) -> NDArray[np.uint8]:
    stored = file[CLASSES]
    return np.asarray(stored[str(row) if isinstance(stored, h5py.Group) else row])


def _shown(images: _Images, counts: NDArray[np.int64]) -> dict[int, str]:
    """The images to draw, with titles: best, median and worst, or else first, middle and last."""
    dice = [foreground_mean(each) for each in overlaps(counts)["dice"]] if images.has_masks else []
    ranked = sorted((-score, row) for row, score in enumerate(dice) if score is not None)
    if not ranked:
        return {row: images.names[row] for row in (0, len(counts) // 2, len(counts) - 1)}
    places = {0: "best", len(ranked) // 2: "median", len(ranked) - 1: "worst"}
    return {
        ranked[place][1]: f"{images.names[ranked[place][1]]}: Dice {-ranked[place][0]:.3f}"
        + f", the {rank}" * (len(ranked) > 1)
        for place, rank in places.items()
    }


def _warnings(split: str, metrics: dict[str, Any]) -> list[str]:
    found, classes = [], metrics["classes"]
    if split in ("val", "train"):
        found.append(f"it has no test split, so the scores are on {split}, and flatter the model")
    if len(classes) == 2 and classes["1"].get("true_share", 0) > 0.5:
        found.append(
            f"class 1, which Dice and IoU score, fills {classes['1']['true_share']:.0%} of its "
            "masks (if what you seek is black in them, add the step classes: {values: [255, 0]})"
        )
    return found
