"""Join several datasets' shards into one set to train on.

A shard is hard-linked if possible. It is rewritten if it has a field that the other datasets lack,
a narrower dtype, or frames that must be scaled to another flux.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from longhaul import durable
from longhaul.config.dataset import ShardSettings
from longhaul.errors import LonghaulError
from longhaul.job import Job, Outcome, TaskInput
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.groups import group_ids
from longhaul.prepare.joining import STARTS, joined_origin, shared_fields
from longhaul.prepare.origin import FLUX_TOLERANCE, WHILE_LOADING, Origin, geometry_conflict
from longhaul.prepare.parts import Part, samples_per_batch
from longhaul.prepare.resampling import working_dtype
from longhaul.prepare.samples import FRAMES, VALID, Batch
from longhaul.prepare.splits import ShuffledSplit, Split
from longhaul.prepare.step import UnfitError
from longhaul.schema import checksum
from longhaul.shards import Dataset, Field, Shard
from longhaul.stages.sharding import index_shards, write_parts

log = logging.getLogger(__name__)

FLUX_FRAMES = 256

Splits = dict[str, NDArray[np.int64]]


def run(job: Job) -> Outcome:
    inputs = {name: job.task(role) for role, name in job.options["datasets"]}
    datasets = {name: Dataset(source.path) for name, source in inputs.items()}
    splits = {
        name: {split: Dataset(inputs[name].path, split).indices for split in each.splits}
        for name, each in datasets.items()
    }
    origins = {name: Origin.of(each.attributes) for name, each in datasets.items()}
    try:
        _check_splits(inputs, splits)
        _check_groups(job, datasets, splits)
        _check_geometry(job, origins)
        _check_bit_depth(job, datasets)
        fields = shared_fields({n: d.fields for n, d in datasets.items()}, job.settings["needed"])
    except UnfitError as error:
        raise LonghaulError(f"experiments.{job.options['experiment']}.dataset: {error}.") from None

    starts = [0, *accumulate(map(len, datasets.values()))][:-1]
    pieces: dict[str, list[NDArray[np.int64]]] = {}
    for start, own in zip(starts, splits.values(), strict=True):
        for split, indices in own.items():
            pieces.setdefault(split, []).append(start + indices)
    joined = {split: np.concatenate(each) for split, each in pieces.items()}
    left = {WHILE_LOADING: job.settings[WHILE_LOADING]} if WHILE_LOADING in job.settings else {}
    attributes = joined_origin(list(origins.values())).attributes | left
    gains = dict.fromkeys(datasets, 1.0)
    if job.settings.get("match_flux") and FRAMES in fields:
        gains = _gains({name: (each, splits[name]["train"]) for name, each in datasets.items()})
    if FRAMES in fields and any(VALID in each.fields for each in datasets.values()):
        fields[VALID] = Field(np.dtype(bool), fields[FRAMES].shape)
    if any(gain != 1 for gain in gains.values()):
        fields[FRAMES] = Field(working_dtype(fields[FRAMES].dtype), fields[FRAMES].shape)
    outputs = index_shards(job, _shards(job, datasets, fields, gains), attributes, joined)
    counts = {split: len(indices) for split, indices in joined.items()}
    log.info("%s", ", ".join(f"{split}: {n:,} samples" for split, n in counts.items()))
    digest = checksum([_samples_digest(source) for source in inputs.values()])
    return Outcome(outputs, {"splits": counts, STARTS: starts, "samples_digest": digest})


def _gains(datasets: Mapping[str, tuple[Dataset, NDArray[np.int64]]]) -> dict[str, float]:
    """The factor that scales each dataset's mean training frame to that of the first dataset."""
    fluxes = {
        name: samples.read(rows[:: len(rows) // FLUX_FRAMES + 1], [FRAMES])[FRAMES].mean(
            dtype=float
        )
        for name, (samples, rows) in datasets.items()
    }
    first = next(iter(fluxes.values()))
    gains = {
        name: float(first / flux) if min(first, flux) > 0 else 1.0 for name, flux in fluxes.items()
    }
    return {name: gain if abs(gain - 1) > FLUX_TOLERANCE else 1.0 for name, gain in gains.items()}


def _samples_digest(source: TaskInput) -> str:
    return str(source.receipt.facts["samples_digest"])


def _check_splits(inputs: Mapping[str, TaskInput], splits: Mapping[str, Splits]) -> None:
    for name, own in splits.items():
        if "train" not in own:
            raise UnfitError(f"{name} has no samples to train on. Give it a split that has some")
    for one, other in permutations(inputs, 2):
        if _samples_digest(inputs[one]) != _samples_digest(inputs[other]):
            continue
        held_out = (indices for split, indices in splits[other].items() if split != "train")
        if any(np.isin(indices, splits[one]["train"]).any() for indices in held_out):
            raise UnfitError(
                f"{one} and {other} have the same samples, and {one} trains on some that {other} "
                "holds out. Remove one of the two"
            )


def _check_groups(job: Job, datasets: Mapping[str, Dataset], splits: Mapping[str, Splits]) -> None:
    """Each dataset is split by itself, so a group that is in two could be on both sides."""
    seen: dict[tuple[Any, ...], tuple[str, str]] = {}
    for name, stated in job.options["group_splits"].items():
        split: Split = TypeAdapter(Split).validate_python(stated)
        assert isinstance(split, ShuffledSplit)
        ids = group_ids(name, split, datasets[name], slice(None))
        for part, indices in splits[name].items():
            for group in np.unique(ids[indices], axis=0).tolist():
                other, its_part = seen.setdefault((split.group, *group), (name, part))
                if its_part != part:
                    raise UnfitError(
                        f"{split.group} {', '.join(map(str, group))} is in the {its_part} split of "
                        f"{other} and in the {part} split of {name}. Put a group's samples in one "
                        "dataset or, if these are different groups, give them different ids"
                    )


def _check_geometry(job: Job, origins: Mapping[str, Origin]) -> None:
    """Repeat the config's check, now including the geometry that the files state."""
    known = {
        name: origin.model_copy(update={"geometry": Geometry(**stated)}).known_geometry
        for (name, origin), stated in zip(origins.items(), job.settings["geometry"], strict=True)
    }
    if conflict := geometry_conflict(known):
        raise UnfitError(conflict)


def _check_bit_depth(job: Job, datasets: Mapping[str, Dataset]) -> None:
    """A model that scales values by their dtype would get 8-bit ones wrong once they are 16-bit."""
    for field in job.settings.get("scaled_by_type", ()):
        types = {
            n: each.fields[field].dtype for n, each in datasets.items() if field in each.fields
        }
        if len({dtype == np.uint16 for dtype in types.values()}) > 1:
            listing = ", ".join(f"{dtype} in {name}" for name, dtype in types.items())
            raise UnfitError(
                f"the field {field} is {listing}, and the model scales it by its type. Set "
                "model.normalise to standard_score, or save them in one type"
            )


def _shards(
    job: Job, datasets: Mapping[str, Dataset], fields: dict[str, Field], gains: Mapping[str, float]
) -> list[Shard]:
    """The shards, in the datasets' order. Rewritten ones use the first dataset's compression."""
    layout = ShardSettings.model_validate(job.settings["shards"][0]["shards"])
    compression = None if layout.compression == "none" else layout.compression
    forms = {name: str(field) for name, field in fields.items()}
    recipe = [job.description.stage_version, forms, compression, layout.level]
    is_dense = all(field.kind == "dense" for field in fields.values())
    size = samples_per_batch(sum(f.sample_bytes for f in fields.values())) if is_dense else 1
    found: list[Shard | Part] = []
    for name, samples in datasets.items():
        read = partial(_read_as, samples, fields, gains[name])
        for shard, path, start in zip(
            samples.shards, samples.files, samples.shard_starts.tolist(), strict=False
        ):
            if samples.fields == fields and gains[name] == 1:
                found.append(linked := replace(shard, file=f"linked-{len(found):05d}.h5"))
                durable.link_or_copy(path, job.folder.path / linked.file)
            elif shard.samples:
                key = checksum(["join", recipe, gains[name], shard.sha256])
                part = Part(key, start, start + shard.samples, size, read)
                found.append(part if is_dense else replace(part, fields=fields))
    parts = [each for each in found if isinstance(each, Part)]
    written = iter(write_parts(job, parts, compression, layout.level)[0] if parts else ())
    return [next(written) if isinstance(each, Part) else each for each in found]


def _read_as(
    samples: Dataset, fields: Mapping[str, Field], gain: float, start: int, stop: int
) -> Batch:
    stored = [name for name in fields if name in samples.fields]
    batch: dict[str, Any] = dict(samples.read(slice(start, stop), stored))
    if VALID in fields and VALID not in stored:
        batch[VALID] = np.ones(batch[FRAMES].shape, bool)
    for name, field in fields.items():
        if samples.fields.get(name, field) == field:
            continue
        if field.kind == "dense":
            batch[name] = batch[name].astype(field.dtype)
        else:
            batch[name] = [batch[name][row].astype(field.dtype) for row in range(stop - start)]
    return batch if gain == 1 else batch | {FRAMES: batch[FRAMES] * gain}
