"""Bringing the samples close to the trainer, as its settings ask. It changes no bit of them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.loader import Loader, node_copy, preload
from longhaul.loader.reading import MapStyle
from longhaul.loader.workers import in_threads
from longhaul.pacing import Pace, Paused
from longhaul.shards import Dataset
from longhaul.training.ranks import Ranks
from longhaul.training.settings import TrainSettings

BURST_S, BURSTS_AHEAD = 0.01, 2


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


def batches_of(
    loader_with: Callable[..., Loader], device: torch.device, epoch: int, start: int
) -> Iterator[Any]:
    """On a CPU the step has every core, and waking a thread for each batch would cost it 4%."""
    if device.type != "cpu":
        yield from loader_with(device=device).epoch(epoch, start)
        return
    batches = loader_with(device=device, workers=0).epoch(epoch, start)
    lengths_s = chain([0.0], repeat(BURST_S))  # The first step waits for one batch alone.
    with closing(in_threads(partial(_burst, batches), lengths_s, 1, BURSTS_AHEAD)) as bursts:
        for burst in iter(bursts.__next__, []):
            yield from burst


def _burst(batches: Iterator[Any], seconds: float) -> list[Any]:
    burst, until_s = [], time.monotonic() + seconds
    for batch in batches:
        burst.append(batch)
        if time.monotonic() > until_s:
            break
    return burst
