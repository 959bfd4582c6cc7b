"""Train a model, and keep its best and its last weights."""

import csv
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from longhaul import durable
from longhaul.config.survey import Use
from longhaul.models import model_module
from longhaul.models.own.network import OwnNetwork
from longhaul.models.settings import ModelSettings
from longhaul.own.running import gradient_faults_of
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.origin import Origin
from longhaul.schema import checksum
from longhaul.stages.job import Job, Outcome, TaskInput
from longhaul.stages.own_code import own_code
from longhaul.stages.samples import open_samples
from longhaul.store.receipt import Receipt
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.devices import describe_device, open_device
from longhaul.training.finetuning import read_weights, start_from
from longhaul.training.learner import reseed
from longhaul.training.loop import Trainer
from longhaul.training.model import Model, weights_of
from longhaul.training.ranks import Ranks, joined
from longhaul.training.settings import FREE_IN_A_JOB, TrainSettings

log = logging.getLogger(__name__)

BEST, LAST, HISTORY = "model.pt", "last.pt", "history.csv"
TRIAL_SAMPLES = 4


def run(job: Job) -> Outcome:
    """Every rank calls this. Only rank 0 writes, and only its outcome counts."""
    geometry = Geometry.model_validate(job.settings["geometry"])
    with joined() as ranks, own_code(job):
        if "twin" not in job.options:
            return _train(job, geometry, ranks)
        return _relabel(job, geometry) if ranks.leads else Outcome({})


def _train(job: Job, geometry: Geometry, ranks: Ranks) -> Outcome:
    options, shards = job.options, job.task("samples")
    name = options["experiment"]
    device = open_device(name, options["device"], options["gpus"], job.threads, ranks.local_rank)
    train = open_samples(job, "train")
    val = open_samples(job, "val") if "val" in train.splits else None
    shapes = {field_name: field.shape for field_name, field in train.fields.items()}
    use = Use.model_validate(options["use"])
    use.check(options["dataset"], dict(shapes))

    model_settings = use.model
    free = {name: options[name] for name in FREE_IN_A_JOB}
    settings = TrainSettings(**job.settings["train"], **free)
    model = _built(model_settings, shapes, settings.seed)
    if isinstance(model, OwnNetwork):
        count = min(TRIAL_SAMPLES, settings.micro_batch_size or settings.batch_size)
        batch = train.read(slice(0, count), model.fields)
        tensors = {field: torch.from_numpy(values).to(device) for field, values in batch.items()}
        model.to(device).try_on(tensors, ranks.count)
    parameters = sum(p.numel() for p in model.parameters())
    rounding = describe_device(device, settings.precision)
    lineage = {"task": _open_ended_key(job), "samples": shards.receipt.facts["samples_digest"]}
    if ranks.leads:
        times = f" × {ranks.count} ranks" * (ranks.count > 1)
        log.info("%s parameters, on %s%s.", f"{parameters:,}", rounding["device"], times)
        if source := job.inputs.get("init_from"):
            label = f"experiments.{name}.train.init_from"
            path = source.path / BEST if isinstance(source, TaskInput) else source.path
            weights = read_weights(path, label)
            lineage["init_from"] = start_from(model, weights, f"{label}: {path}")
            if isinstance(model, OwnNetwork):
                # Nothing calibrates its buffers.
                model.load_state_dict(weights, strict=False)
    checkpoints = Checkpoints(job.folder, lineage, job.guard)
    trainer = Trainer(name, model, settings, device, checkpoints, job.pace, ranks)
    with gradient_faults_of(model_settings):
        standing = trainer.fit(train, val)
    if not ranks.leads:
        return Outcome({})

    checkpoints.keep_final()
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
    course = {
        "ranks": ranks.count,
        "rank_counts": standing.rank_counts,
        "continued_from": standing.continued_from,
        "epoch_times": standing.epoch_times,
        "waited_for_data_s": round(standing.waited_s, 4),
    }
    return Outcome(_outputs(job), facts, rounding | course)


def _built(settings: ModelSettings, shapes: dict[str, tuple[int, ...]], seed: int) -> Model:
    reseed(torch.device("cpu"), seed)
    torch.manual_seed(seed)
    model: Model = model_module(settings.name, "network").build(settings, shapes)
    return model


def _open_ended_key(job: Job) -> str:
    """The task's identity, less the settings that say only when to stop."""
    train = job.settings["train"]
    endings = ("patience",) if train["schedule"] == "one_cycle" else ("patience", "epochs")
    steps = {name: value for name, value in train.items() if name not in endings}
    inputs = {role: source["identity"] for role, source in job.description.inputs.items()}
    return checksum([job.description.stage_version, job.settings["model"], steps, inputs])


def _relabel(job: Job, geometry: Geometry) -> Outcome:
    source, receipt = Path(job.options["twin"]["folder"]), Receipt(**job.options["twin"]["receipt"])
    # A copy in results/ has gone back to the store since this job was planned.
    if (stored := job.store.folder(receipt.stage, receipt.name, receipt.key)).finished():
        source = stored.path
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
