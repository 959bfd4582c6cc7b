"""Writes datasets in the layout of Cerebras's Model Zoo."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards import hdf5
from longhaul.shards.cerebras import COUNT_KEY, PARAMS_NAME, example_name, meta_name
from longhaul.shards.dataset import Dataset, Folder
from longhaul.shards.format import DENSE
from longhaul.shards.manifest import as_json
from longhaul.shards.options import (
    Advance,
    check_count,
    check_name,
    even_bounds,
    progress_callback,
    writing_to,
)
from longhaul.shards.samples import BATCH_BYTES


def export_cerebras(
    folder: Folder,
    splits: Mapping[str, Dataset],
    *,
    files: int = 10,
    prefix: str = "preprocessed_data",
    params: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> None:
    """Create `folder` atomically, with up to `files` files for each split.

    Cerebras's UNet expects the splits "train_input" and "eval_input", and the fields "image"
    and "label". `params` goes into data_params.json.
    """
    target = local_path(folder).resolve()
    _check(target, splits, files, prefix)
    record = as_json(target, params or {})
    record["input_args"] = {"name": prefix, "num_output_files": files, "output_dir": str(target)}
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}{durable.UNFINISHED_SUFFIX}")
    with writing_to(target):
        temporary.mkdir(parents=True)
    try:
        with progress_callback(target, sum(map(len, splits.values())), progress) as advance:
            for split, dataset in splits.items():
                (temporary / split).mkdir()
                lines = []
                for number, (start, stop) in enumerate(pairwise(even_bounds(len(dataset), files))):
                    name = f"{prefix}-{number}_p0.h5"
                    _write_file(temporary / split / name, dataset, start, stop, advance)
                    lines.append(b"%s %d\n" % (os.fsencode(target / split / name), stop - start))
                (temporary / meta_name(split)).write_bytes(b"".join(lines))
                record.setdefault(split, {})
                record[f"{split}_hdf"] = {
                    "n_docs": len(dataset),
                    "total_written": len(dataset),
                    "dataset_range": {"0": [0, len(dataset) - 1]},
                }
        (temporary / PARAMS_NAME).write_text(json.dumps(record, indent=4, sort_keys=True) + "\n")
        for path in [*temporary.rglob("*"), temporary]:
            durable.flush(path)
        durable.rename(temporary, target)
        durable.flush(target.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _check(target: Path, splits: Mapping[str, Dataset], files: int, prefix: str) -> None:
    check_count(target, "files", files)
    check_name(target, "prefix", prefix)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise LonghaulError(f"{target} exists. Export to a new or empty folder.")
    if not isinstance(splits, Mapping) or not splits:
        raise LonghaulError(f"{target}: there is no split. Give {{'train_input': dataset}}.")
    for split, dataset in splits.items():
        check_name(target, "split", split)
        if not isinstance(dataset, Dataset):
            raise LonghaulError(
                f"{target}: split {split!r} is a {type(dataset).__name__}. "
                "Give a Dataset, such as write() returns."
            )
        if not len(dataset):
            raise LonghaulError(f"{target}: split {split!r} has no sample. Leave it out.")
        for name, field in dataset.fields.items():
            if field.kind != DENSE:
                raise LonghaulError(
                    f"{target}: field {name!r} is {field}, and Cerebras's layout holds only "
                    "dense fields. Write a dataset with that field padded or left out."
                )


def _write_file(path: Path, dataset: Dataset, start: int, stop: int, advance: Advance) -> None:
    sample_bytes = sum(field.sample_bytes for field in dataset.fields.values())
    step = max(BATCH_BYTES // max(sample_bytes, 1), 1)
    with hdf5.creating(path, 1) as (file, check_writes):
        file.attrs[COUNT_KEY] = np.int64(stop - start)
        for first in range(start, stop, step):
            count = min(step, stop - first)
            batch = dataset.read(slice(first, first + count))
            for row in range(count):
                group = hdf5.create_group(file, example_name(first - start + row))
                for name, values in batch.items():
                    group.create_dataset(name, data=values[row], track_times=False)
            check_writes()
            advance(count)
