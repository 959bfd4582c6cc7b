"""Scores a trained model by the user's `train.metrics`, for metrics.json.

The samples take the same path as in validation, so the scores compare with those in history.csv.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from longhaul import durable
from longhaul.models.request import METRICS, Request, lacks_labels
from longhaul.shards import Dataset
from longhaul.training.data import loader_for
from longhaul.training.devices import autocast
from longhaul.training.distributed import ProcessGroup
from longhaul.training.metrics import Metrics, Scores, from_storable, storable
from longhaul.training.seeding import reseed
from longhaul.training.settings import TrainSettings
from longhaul.training.tensors import read_sealed, write_sealed

NAME = "metrics"


def user_scores(request: Request[Any], train: TrainSettings, work: Path) -> Scores | None:
    """None if the samples lack the targets."""
    (_, samples), *_ = request.to_score
    fields = request.network.fields
    if not set(fields) <= samples.fields.keys() or lacks_labels(samples, fields):
        return None
    metrics = Metrics(train.metrics or {}, request.device, ProcessGroup())
    for path in _saved_batches(request, samples, train, metrics, work / NAME):
        metrics.update(from_storable(read_sealed(path)))
    return metrics.compute()


def add_to_metrics_file(request: Request[Any], scores: Scores | None) -> None:
    path = request.folder / METRICS
    record = durable.read_json(path) or {}
    if scores is None:
        lack = request.warned(["it lacks the targets that train.metrics need"])
        record["warnings"] = [*record.get("warnings", ()), *lack]
    durable.write_json(path, record | (scores or {}), request.guard)


@torch.no_grad()
def _saved_batches(
    request: Request[Any], samples: Dataset, train: TrainSettings, metrics: Metrics, folder: Path
) -> list[Path]:
    """Each batch's output and targets go to a file, so that preemption repeats no forward pass."""
    model, device, size = (
        request.network,
        request.device,
        train.micro_batch_size or train.batch_size,
    )
    loader = loader_for(
        model, samples, train, training=False, batch_size=size, device=device, workers=0
    )
    paths = [folder / f"batch {number}.pt" for number in range(len(loader))]

    def write_missing(rows: slice) -> None:
        for number in range(rows.start // size, -(-rows.stop // size)):
            if paths[number].exists() and read_sealed(paths[number]):
                continue
            reseed(device, train.seed, number)
            with closing(loader.epoch(0, number)) as batches, autocast(device, train.precision):
                model.loss(next(batches))
            whole = metrics.take_recorded()
            assert whole
            with durable.replacing(paths[number], request.guard) as aside:
                write_sealed(aside, storable(whole))

    model.loss_inputs_hook = metrics.record
    request.batches.write_files(NAME, len(samples), size, write_missing)
    model.loss_inputs_hook = None
    return paths
