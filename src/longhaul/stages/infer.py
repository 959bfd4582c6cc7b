"""Run a trained model over a dataset."""

import shutil

from longhaul import durable, registry
from longhaul.config.preflight import ModelUsage
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.job import Job, Outcome
from longhaul.models.request import Request
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.models.settings import IN_PLACE, MEASURED
from longhaul.models.user_metrics import add_to_metrics_file, user_scores
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from longhaul.stage import BEST
from longhaul.stages.in_place import open_in_place, verifying_archives
from longhaul.stages.samples import open_samples
from longhaul.stages.user_code import user_code
from longhaul.trained import load_model, restored
from longhaul.training.devices import describe_device, open_job_device
from longhaul.training.settings import TrainSettings


def run(job: Job) -> Outcome:
    with user_code(job), verifying_archives(job):
        return _infer(job)


def _infer(job: Job) -> Outcome:
    options = job.options
    device = open_job_device(job)
    model = load_model(job.task("model").path / BEST)
    samples, measured = open_in_place(job) if IN_PLACE in job.settings else _open_shards(job)
    usage = ModelUsage.model_validate(options["usage"])
    usage.check(options["dataset"], {name: field.shape for name, field in samples.fields.items()})
    # The device is not in this path, so that a job can resume on another kind of node.
    work = job.folder.work / f"{job.inputs_digest[:16]}-{options['batch_size']}"
    # Build from the config's settings, so that a stored file never chooses the code to run.
    network = restored(usage.model, model)
    request = Request(
        experiment=options["experiment"],
        dataset=options["dataset"],
        settings=usage.infer,
        network=network.to(device),
        device=device,
        trained_on=model.origin,
        samples=samples,
        origin=Origin(**samples.attributes, geometry=job.settings["geometry"]),
        splits={name: open_samples(job, name) for name in samples.splits}
        if usage.training
        else None,
        tasks=job.task_folders(),
        folder=job.folder.path,
        batches=ResumableBatches(work, f"infer {options['dataset']}", job.preemption, job.guard),
        guard=job.guard,
        hooks=[registry.model(name).hooks for name in options["hooks"]],
        measured=measured,
    )
    train = TrainSettings(**options["scoring"]) if "scoring" in options else None
    scores = user_scores(request, train, work) if train else None
    paths = import_object(registry.model(usage.model.name).infer)(request)
    required = registry.stage(job.description.stage).outputs
    if missing := [name for name in required if job.folder.path / name not in paths]:
        raise LonghaulError(
            f"The model {usage.model.name} has returned no {missing[0]} from its `infer`. Have it "
            f"write and return {', '.join(required)}."
        )
    if train:
        add_to_metrics_file(request, scores)
    for role, name in options["figures"].items():
        # Beside the results, so that the report shows it.
        paths.append(job.folder.path / name)
        with durable.replacing(paths[-1], job.guard) as aside:
            shutil.copyfile(request.tasks[role] / name, aside)
    rounding = describe_device(device, usage.infer.computes_in)
    rounding |= {"batch_size": options["batch_size"]}
    return Outcome(dict.fromkeys(paths), rounding=rounding)


def _open_shards(job: Job) -> tuple[Dataset, Dataset | None]:
    return open_samples(job), Dataset(job.task(MEASURED).path) if MEASURED in job.inputs else None
