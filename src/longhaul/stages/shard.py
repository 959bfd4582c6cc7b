"""Splits and indexes prepared samples. Their files are linked, unless `shards` changes them."""

import logging
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from longhaul import durable
from longhaul.config.dataset import ShardSettings
from longhaul.errors import LonghaulError
from longhaul.job import Job, Outcome
from longhaul.prepare.groups import read_groups
from longhaul.prepare.origin import WHILE_LOADING, Origin
from longhaul.prepare.parts import Part, batch_size_for, cut_into_parts
from longhaul.prepare.samples import BLANK, IDENTITY, LABELLED, POSITIONS, STATED_POSITIONS
from longhaul.prepare.splits import Mask, Population, Split, require_labels, split_masks
from longhaul.schema import checksum
from longhaul.shards import Dataset, Shard
from longhaul.stages.sharding import index_shards, write_parts

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


def run(job: Job) -> Outcome:
    prepared, layout = job.task("samples"), ShardSettings.model_validate(job.settings["shards"])
    samples = Dataset(prepared.path)
    if "split" in job.settings:
        splits = _splits(job, samples)
    else:
        # Reference datasets and imported shards bring their own.
        splits = {name: Dataset(prepared.path, name).indices for name in samples.splits}
        _check_imported_splits(job.options["dataset"], splits)
    if job.options["trains"] and "train" not in splits:
        raise LonghaulError(
            f"datasets.{job.options['dataset']} came without a split named train, and an "
            "experiment trains on it. Add split."
        )
    as_prepared = ShardSettings(samples_per_shard=prepared.receipt.settings.get("samples_per_part"))
    if layout == as_prepared:
        shards = list(samples.shards)
        for shard in shards:
            durable.link_or_copy(prepared.path / shard.file, job.folder.path / shard.file)
    else:
        shards = _repack(job, samples, layout)
    left = {WHILE_LOADING: job.settings[WHILE_LOADING]} if WHILE_LOADING in job.settings else {}
    outputs = index_shards(job, shards, {**samples.attributes, **left}, splits)
    counts = {name: len(indices) for name, indices in splits.items()}
    log.info("%s", ", ".join(f"{name}: {n:,} samples" for name, n in counts.items()) or "No split.")
    facts = {"splits": counts, "samples_digest": prepared.digest}
    return Outcome(outputs, facts)


def _check_imported_splits(dataset: str, splits: dict[str, NDArray[np.int64]]) -> None:
    for first, second in combinations([name for name in SPLITS if name in splits], 2):
        if (shared := np.intersect1d(splits[first], splits[second])).size:
            raise LonghaulError(
                f"datasets.{dataset} came with sample {shared[0]} in both {first} and {second}. "
                "Correct its splits, or add split."
            )
    if unused := sorted(splits.keys() - SPLITS):
        log.warning("datasets.%s: models use only train, val and test, not %s.", dataset, unused[0])


def _splits(job: Job, samples: Dataset) -> dict[str, NDArray[np.int64]]:
    dataset = job.options["dataset"]
    split: Split = TypeAdapter(Split).validate_python(job.settings["split"])
    origin = Origin.of(samples.attributes)
    # The copies of a sample are too alike to lie in different splits.
    originals = slice(None, None, origin.copies)
    wanted = (IDENTITY, POSITIONS, STATED_POSITIONS, LABELLED, BLANK)
    known = samples.read(originals, [field for field in wanted if field in samples.fields])
    identities, positions = known[IDENTITY], known.get(STATED_POSITIONS, known.get(POSITIONS))
    if getattr(positions, "shape", None) != (len(identities), 2):
        positions = None  # A field of that name may be a molecule's atoms, and no place in a scan.
    groups = read_groups(dataset, split, samples, originals)
    population = Population(
        origin.grid, len(identities), positions, identities, known.get(BLANK), groups
    )
    masks = split_masks(dataset, split, population)
    if LABELLED in known:
        require_labels(dataset, masks, known[LABELLED])
        masks = {
            name: _with_labels(dataset, name, mask, known[LABELLED]) for name, mask in masks.items()
        }
    return {name: np.flatnonzero(mask.repeat(origin.copies)) for name, mask in masks.items()}


def _with_labels(dataset: str, name: str, mask: Mask, labelled: Mask) -> Mask:
    """Drops the unlabelled samples: a stage that makes labels may cover only part of a scan."""
    if name == "test":
        return mask
    if lost := int((mask & ~labelled).sum()):
        log.warning(
            "datasets.%s.split: %d samples are left out of %s. They lie outside the rows and "
            "columns that labels are made for.",
            dataset,
            lost,
            name,
        )
    return mask & labelled


def _repack(job: Job, samples: Dataset, layout: ShardSettings) -> list[Shard]:
    recipe = [job.description.stage_version, job.settings["shards"]]
    parts = cut_into_parts(
        recipe,
        lambda start, stop: samples.read(slice(start, stop)),
        len(samples),
        layout.samples_per_shard or len(samples),
        batch_size_for(samples.fields),
    )
    # Keyed by content, so that a dataset that grows reuses its earlier shards.
    parts = [replace(part, key=checksum([recipe, _contents(samples, part)])) for part in parts]
    compression = None if layout.compression == "none" else layout.compression
    return write_parts(job, parts, compression, layout.level)[0]


def _contents(samples: Dataset, part: Part) -> list[object]:
    """The shards that the part reads, its offset in the first of them, and its length."""
    starts = samples.shard_starts
    first, last = starts.searchsorted([part.start, part.stop - 1], "right") - 1
    digests = [shard.sha256 for shard in samples.shards[first : last + 1]]
    return [digests, part.start - int(starts[first]), part.stop - part.start]
