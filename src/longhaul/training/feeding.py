"""Bringing the samples close to the trainer, as its settings ask. It changes no bit of them."""

import os
from collections.abc import Sequence

from longhaul.errors import LonghaulError
from longhaul.loader import node_copy, preload
from longhaul.loader.reading import MapStyle
from longhaul.pacing import Pace, Paused
from longhaul.shards import Dataset
from longhaul.training.ranks import Ranks
from longhaul.training.settings import TrainSettings


def brought_close(
    name: str,
    datasets: Sequence[Dataset],
    fields: Sequence[str],
    settings: TrainSettings,
    pace: Pace,
    ranks: Ranks,
) -> Sequence[MapStyle]:
    """Every rank calls this. If one is told to stop, all raise `Paused`."""

    def guard() -> None:
        if pace.must_stop():
            raise Paused

    close: Sequence[MapStyle] | None = datasets
    key = "node_copy"
    try:
        if settings.node_copy:
            to = None if settings.node_copy is True else _expanded(settings.node_copy)
            close = datasets = [node_copy(each, to, guard=guard) for each in datasets]
        if settings.preload:
            key = "preload"
            close = [preload(each, fields=fields, guard=guard) for each in datasets]
    except LonghaulError as error:
        raise LonghaulError(f"experiments.{name}.train.{key}: {error}") from None
    except Paused:
        close = None
    if ranks.any(close is None) or close is None:
        raise Paused
    return close


def _expanded(folder: str) -> str:
    """Here and not in the plan, since a node's scratch folder is known only on the node."""
    expanded = os.path.expanduser(os.path.expandvars(folder))
    if "$" in expanded:
        raise LonghaulError(f"{folder} has a variable that is not set on this node. Correct it.")
    return expanded
