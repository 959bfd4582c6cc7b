"""Train a model, and keep its best and its last weights."""

import csv
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from longhaul import durable
from longhaul.config.settings import ModelSettings
from longhaul.config.survey import Use
from longhaul.models import model_module
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from longhaul.stages.job import Job, Outcome
from longhaul.store.receipt import Receipt
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.devices import describe_device, open_device
from longhaul.training.loop import Trainer, weights_of
from longhaul.training.settings import TrainSettings

log = logging.getLogger(__name__)

BEST, LAST, HISTORY = "model.pt", "last.pt", "history.csv"


def run(job: Job) -> Outcome:
    geometry = Geometry.model_validate(job.settings["geometry"])
    return _relabel(job, geometry) if "twin" in job.options else _train(job, geometry)


def _train(job: Job, geometry: Geometry) -> Outcome:
    name, shards = job.options["experiment"], job.task("samples")
    device = open_device(name, job.options["device"], job.options["gpus"], job.threads)
    train = Dataset(shards.path, "train")
    val = Dataset(shards.path, "val") if "val" in train.splits else None
    shapes = {field_name: field.shape for field_name, field in train.fields.items()}
    Use.model_validate(job.options["use"]).check(job.options["dataset"], dict(shapes))

    model_settings = ModelSettings.model_validate(job.settings["model"])
    settings = TrainSettings(
        **job.settings["train"], checkpoint_every_s=job.options["checkpoint_every_s"]
    )
    torch.manual_seed(settings.seed)
    model = model_module(model_settings.name, "network").build(model_settings, shapes)
    parameters, rounding = sum(p.numel() for p in model.parameters()), describe_device(device)
    log.info("%s parameters, on %s.", f"{parameters:,}", rounding["device"])
    belongs_to = {
        "task": job.description.identity,
        "samples": shards.receipt.facts["samples_digest"],
    }
    checkpoints = Checkpoints(job.folder.work, belongs_to, job.guard)
    # An unfinished training under another geometry has the same identity.
    checkpoints.adopt(each.work for each in job.store.namesakes("train", job.description.name))
    standing = Trainer(name, model, settings, device, checkpoints, job.pace).fit(train, val)

    origin = Origin(**train.attributes, geometry=geometry)
    best = TrainedModel(model_settings, shapes, origin, standing.best_epoch, standing.best_weights)
    last = replace(best, epoch=standing.epoch, weights=weights_of(model))
    save_model(job.folder.path / BEST, best, job.guard)
    save_model(job.folder.path / LAST, last, job.guard)
    _write_history(job, standing.history)
    facts = {
        "parameters": parameters,
        "best_epoch": best.epoch,
        "best_val_loss": standing.history[best.epoch - 1]["val_loss"],
    }
    return Outcome(_outputs(job), facts, rounding)


def _relabel(job: Job, geometry: Geometry) -> Outcome:
    source, receipt = Path(job.options["twin"]["folder"]), Receipt(**job.options["twin"]["receipt"])
    log.info("Only the geometry differs from %s, so its weights serve.", source)
    for name in (BEST, LAST):
        model = load_model(source / name)
        origin = model.origin.model_copy(update={"geometry": geometry})
        save_model(job.folder.path / name, replace(model, origin=origin), job.guard)
    with durable.replacing(job.folder.path / HISTORY, job.guard) as aside:
        shutil.copyfile(source / HISTORY, aside)
    return Outcome(_outputs(job), receipt.facts, {"weights_from": receipt.key}, receipt.inputs)


def _write_history(job: Job, rows: list[dict[str, Any]]) -> None:
    with (
        durable.replacing(job.folder.path / HISTORY, job.guard) as aside,
        aside.open("w", newline="") as stream,
    ):
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _outputs(job: Job) -> dict[Path, None]:
    return {job.folder.path / name: None for name in (BEST, LAST, HISTORY)}
