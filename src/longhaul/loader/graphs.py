"""Offsets node indices when graphs are concatenated, so each edge stays within its own graph."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.shards import Ragged

# PyTorch Geometric's field names.
EDGES = re.compile(r"(.+_)?edge_index|face")
NODES = ("x", "pos", "z", "nodes")
# An integer field with such a name may hold node indices, unless the name also matches PROPERTY.
MAYBE_EDGES = re.compile(
    r"(?<![a-z])(edge|bond|face|link|pair|triangle|sender|receiver|neighbo|connect|adj|src|dst|idx)"
    r"|ind(ex|ices)"
)
PROPERTY = re.compile(r"type|attr|feat|weight|label|order|length|mask|class")


def node_offsets(
    batch: Mapping[str, Any], field: str, nodes: str | bool | None
) -> NDArray[np.int64] | None:
    """Return each sample's node offset, int64 (n,), or None if `field` holds no node indices."""
    edges: Ragged = batch[field]
    is_integer = edges.values.dtype.kind in "iu"
    if nodes is False or (nodes is None and not (is_integer and may_be_edges(batch, field))):
        return None
    if not isinstance(nodes, str):
        nodes = next((name for name in NODES if name in batch and EDGES.fullmatch(field)), None)
    if nodes is None or nodes not in batch or not is_integer:
        raise LonghaulError(
            f"Concatenate: field {field!r} may number the nodes of a graph. If so, it must hold "
            f"integers, and nodes= must name the one of {', '.join(batch)} that has a row for each "
            "node. If not, give nodes=False."
        )
    counts = _rows(batch, nodes, len(edges))
    owners = np.repeat(np.arange(len(edges)), np.diff(edges.offsets))
    if (outside := (edges.values < 0) | (edges.values >= counts[owners])).any():
        raise LonghaulError(
            f"Concatenate: field {field!r} holds {edges.values[outside][0]} in a sample whose "
            f"{nodes!r} has {counts[owners][outside][0]} rows. Number each graph's nodes from 0."
        )
    return np.cumsum(counts) - counts


def may_be_edges(batch: Mapping[str, Any], field: str) -> bool:
    shapes = batch[field].shapes
    are_pairs = shapes.shape[1] == 2 and bool((shapes == 2).all(0).any())
    looks_like_edges = MAYBE_EDGES.search(field.lower()) or (
        are_pairs and batch.keys() & {*NODES} - {field}
    )
    return bool(EDGES.fullmatch(field) or (looks_like_edges and not PROPERTY.search(field.lower())))


def _rows(batch: Mapping[str, Any], name: str, samples: int) -> NDArray[np.int64]:
    """Return each sample's row count, (n,), for a ragged, concatenated, padded or dense field."""
    if isinstance(batch[name], Ragged):
        return np.array(batch[name].shapes[:, 0], np.int64)
    if f"{name}_owner" in batch:
        return np.bincount(batch[f"{name}_owner"], minlength=samples)
    if np.ndim(batch[name]) < 2:
        raise LonghaulError(f"Concatenate: field {name!r} has no row for each node. Name another.")
    return np.full(samples, batch[name].shape[1])
