"""The train stage: trains a model, and keeps its best and its last weights."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from longhaul import durable, registry
from longhaul.config.preflight import ModelUsage
from longhaul.importing import import_object
from longhaul.job import Job, Outcome, TaskInput
from longhaul.models.settings import ModelSettings
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.origin import Origin
from longhaul.schema import checksum
from longhaul.stage import BEST, LAST, USER_LOSS
from longhaul.stages.samples import open_samples
from longhaul.stages.user_code import user_code
from longhaul.store.receipt import Receipt
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.devices import describe_device, open_job_device
from longhaul.training.distributed import ProcessGroup, process_group
from longhaul.training.finetuning import freeze, load_pretrained
from longhaul.training.history import HISTORY, HistoryWriter
from longhaul.training.loop import Trainer
from longhaul.training.model import Model
from longhaul.training.seeding import reseed
from longhaul.training.settings import FREE_IN_A_JOB, TrainSettings
from longhaul.training.step import TrainStep
from longhaul.usercode.running import backward_errors

log = logging.getLogger(__name__)


def run(job: Job) -> Outcome:
    """Every rank calls this. Only rank 0 writes, and only its outcome counts."""
    geometry = Geometry.model_validate(job.settings["geometry"])
    with process_group(job.description.key) as ranks, user_code(job):
        if "twin" not in job.options:
            return _train(job, geometry, ranks)
        return _copy_with_geometry(job, geometry) if ranks.is_main else Outcome({})


def _train(job: Job, geometry: Geometry, ranks: ProcessGroup) -> Outcome:
    options, shards = job.options, job.task("samples")
    name = options["experiment"]
    device = open_job_device(job, ranks)
    train = open_samples(job, "train")
    val = open_samples(job, "val") if "val" in train.splits else None
    shapes = {field_name: field.shape for field_name, field in train.fields.items()}
    usage = ModelUsage.model_validate(options["usage"])
    usage.check(options["dataset"], dict(shapes))

    model_settings = usage.model
    free = {name: options[name] for name in FREE_IN_A_JOB}
    settings = TrainSettings(**job.settings["train"], **free)
    model = _build_model(model_settings, shapes, settings.seed)
    model.set_up(train, settings, device, ranks.count)
    parameters = sum(p.numel() for p in model.parameters())
    rounding = describe_device(device, settings.precision)
    lineage = {
        "task": _lineage_key(job, settings),
        "samples": shards.receipt.facts["samples_digest"],
    }
    if ranks.is_main:
        times = f" × {ranks.count} ranks" * (ranks.count > 1)
        log.info("%s parameters, on %s%s.", f"{parameters:,}", rounding["device"], times)
        if source := job.inputs.get("init_from"):
            label = f"experiments.{name}.train.init_from"
            path = source.path / BEST if isinstance(source, TaskInput) else source.path
            lineage["init_from"] = load_pretrained(model, path, label, settings.init_weights)
    if settings.freeze:
        freeze(model, settings.freeze, f"experiments.{name}.train.freeze")
    has_user_loss = job.description.scope == USER_LOSS
    checkpoints = Checkpoints(job.folder, lineage, job.guard, skip_distributed_v1=has_user_loss)
    step = TrainStep(name, model, settings, device, ranks, len(train))
    history = HistoryWriter(job.folder.path, settings, job.guard)
    with backward_errors(model_settings):
        train_state = Trainer(step, checkpoints, job.preemption, history).fit(train, val)
    if not ranks.is_main:
        return Outcome({})

    checkpoints.keep_final()
    origin = Origin(**train.attributes, geometry=geometry)
    best = TrainedModel(
        model_settings, shapes, origin, train_state.best_epoch, train_state.best_weights
    )
    last = replace(best, epoch=train_state.epoch, weights=step.weights())
    save_model(job.folder.path / BEST, best, job.guard)
    save_model(job.folder.path / LAST, last, job.guard)
    history.write_csv(train_state)
    facts = {
        "parameters": parameters,
        "best_epoch": best.epoch,
        "best_val_loss": train_state.history[best.epoch - 1]["val_loss"],
    }
    run = {
        "ranks": ranks.count,
        "rank_counts": train_state.rank_counts,
        "continued_from": train_state.continued_from,
        "epoch_times": train_state.epoch_times,
        "waited_for_data_s": round(train_state.waited_s, 4),
    }
    if settings.monitor:
        facts[f"best_{settings.monitor}"] = train_state.history[best.epoch - 1][settings.monitor]
    if settings.target is not None:
        facts["epochs_to_target"] = epoch = train_state.target_epoch(settings)
        run["time_to_target_s"] = epoch and train_state.epoch_times[epoch - 1].get("elapsed_s")
    return Outcome(_outputs(job), facts, rounding | run)


def _build_model(settings: ModelSettings, shapes: dict[str, tuple[int, ...]], seed: int) -> Model:
    reseed(torch.device("cpu"), seed)
    torch.manual_seed(seed)
    model: Model = import_object(registry.model(settings.name).build)(settings, shapes)
    return model


def _lineage_key(job: Job, settings: TrainSettings) -> str:
    """The task's identity, without the settings that only say when to stop."""
    train, version = job.settings["train"], job.description.stage_version
    steps = {name: value for name, value in train.items() if name not in settings.stop_conditions}
    # On one rank, version 2 took the same steps with a user's loss, so they need not be repeated.
    if (job.description.scope, version) == (USER_LOSS, 3):
        version = 2
    inputs = {role: source["identity"] for role, source in job.description.inputs.items()}
    return checksum([version, job.settings["model"], steps, inputs])


def _copy_with_geometry(job: Job, geometry: Geometry) -> Outcome:
    """Copies a finished training that differs only in geometry, which no weight depends on."""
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


def _outputs(job: Job) -> dict[Path, None]:
    return {job.folder.path / name: None for name in (BEST, LAST, HISTORY)}
