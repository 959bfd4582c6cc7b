"""Reads which group each sample belongs to, for a split that keeps groups together."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.prepare.samples import IDENTITY, MEMBER
from longhaul.prepare.segmentation import member_names
from longhaul.prepare.splits import ShuffledSplit, Split
from longhaul.shards import Dataset

# A group's id may be a few numbers, such as a site and a run, but not an image.
MAX_ID_BYTES = 1024


def read_groups(
    dataset: str, split: Split, samples: Dataset, rows: slice
) -> NDArray[np.uint64] | None:
    """A number for each of those samples, which does not depend on the samples' order."""
    if not isinstance(split, ShuffledSplit) or split.group is None:
        return None
    ids = group_ids(dataset, split, samples, rows)
    return np.unique(ids, axis=0, return_inverse=True)[1].ravel().astype(np.uint64)


def group_ids(dataset: str, split: ShuffledSplit, samples: Dataset, rows: slice) -> NDArray[Any]:
    """The id of each of those samples' group, as a row of numbers or of texts."""
    name, where = str(split.group), f"datasets.{dataset}.split"
    if name not in samples.fields:
        known = ", ".join(sorted(samples.fields.keys() - {IDENTITY}))
        raise LonghaulError(f"{where}.group is {name}, and the fields are {known}. Name one.")
    field = samples.fields[name]
    is_text = name == MEMBER or field.kind == "text"
    if not is_text and (field.kind != "dense" or field.sample_bytes > MAX_ID_BYTES):
        raise LonghaulError(f"{where}.group is {name}, which holds {field}. Name a field of ids.")
    if split.pattern is not None and not is_text:
        raise LonghaulError(f"{where}.pattern matches text, and {name} holds numbers. Remove it.")
    batch = samples.read(rows, [name])
    if is_text:
        texts = member_names(batch) if name == MEMBER else batch[name].tolist()
        ids = np.array(texts if split.pattern is None else _matches(where, split.pattern, texts))
    else:
        ids = batch[name]
        if (ids != ids).any():
            raise LonghaulError(f"{where}.group: {name} holds NaN. Give every sample a group.")
    return ids.reshape(len(ids), -1)


def _matches(where: str, pattern: str, texts: Sequence[str]) -> list[tuple[str, ...]]:
    """What the pattern's parentheses capture in each text or, if it has none, its whole match."""
    found = []
    for text in texts:
        if not (match := re.search(pattern, text)):
            raise LonghaulError(f"{where}.pattern does not match {text!r}. Make it match all.")
        found.append(match.groups("") or (match[0],))
    return found
