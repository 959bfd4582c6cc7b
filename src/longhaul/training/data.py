"""Data loading for the trainer: node-local copies, preloading and prefetching."""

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
from longhaul.preemption import Paused, Preemption
from longhaul.shards import Dataset
from longhaul.training.distributed import ProcessGroup
from longhaul.training.model import Model
from longhaul.training.settings import TrainSettings

BURST_S, BURSTS_AHEAD = 0.01, 2


def staged_datasets(
    name: str,
    datasets: Sequence[Dataset],
    fields: Sequence[str],
    settings: TrainSettings,
    preemption: Preemption,
    ranks: ProcessGroup,
) -> Sequence[MapStyle]:
    """The datasets, copied to the node or preloaded if the settings ask. No sample changes.

    Every rank calls this. If one is preempted, all raise `Paused`.
    """

    def guard() -> None:
        if preemption.should_stop():
            raise Paused

    staged: Sequence[MapStyle] | None = datasets
    key = "node_copy"
    try:
        if settings.node_copy:
            to = None if settings.node_copy is True else _expanded(settings.node_copy)
            staged = datasets = [node_copy(each, to, guard=guard) for each in datasets]
        if settings.preload:
            key = "preload"
            staged = [preload(each, fields=fields, guard=guard) for each in datasets]
    except LonghaulError as error:
        raise LonghaulError(f"experiments.{name}.train.{key}: {error}") from None
    except Paused:
        staged = None
    if ranks.any(staged is None) or staged is None:
        raise Paused
    return staged


def _expanded(folder: str) -> str:
    """Expanded in the job and not in the plan, since only a node knows its scratch folder."""
    expanded = os.path.expanduser(os.path.expandvars(folder))
    if "$" in expanded:
        raise LonghaulError(f"{folder} has a variable that is not set on this node. Correct it.")
    return expanded


def loader_for(
    model: Model, dataset: MapStyle, settings: TrainSettings, *, training: bool, **options: Any
) -> Loader:
    """The loader of the training split, or of a split to evaluate. `options` are `Loader`'s."""
    return Loader(
        dataset,
        options.pop("batch_size", settings.batch_size),
        fields=model.fields,
        shuffle=training,
        shuffle_block=settings.shuffle_block if training else None,
        seed=settings.seed,
        transforms=model.transforms(training),
        **options,
    )


def epoch_batches(
    loader_with: Callable[..., Loader], device: torch.device, epoch: int, start: int
) -> Iterator[Any]:
    """One epoch's batches from step `start` on, prefetched by a thread.

    On a CPU the thread reads several batches each time it wakes. The step uses every core, and a
    wake-up for each batch would slow it by 4%.
    """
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
