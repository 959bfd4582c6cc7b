"""Run a trained model over a dataset."""

import shutil

from longhaul import durable
from longhaul.config.survey import Use
from longhaul.importing import imported
from longhaul.models import model_module
from longhaul.models.ptychonn.reconstruction import FIGURE
from longhaul.models.ptychonn.steps import RECONSTRUCTION
from longhaul.models.request import Request
from longhaul.models.sweeps import Sweeps
from longhaul.prepare.origin import Origin
from longhaul.stages.job import Job, Outcome
from longhaul.stages.own_code import own_code
from longhaul.stages.samples import open_samples
from longhaul.stages.train import BEST
from longhaul.trained import load_model, restored
from longhaul.training.devices import describe_device, open_device


def run(job: Job) -> Outcome:
    with own_code(job):
        return _infer(job)


def _infer(job: Job) -> Outcome:
    options = job.options
    device = open_device(options["experiment"], options["device"], options["gpus"], job.threads)
    model, samples = load_model(job.task("model").path / BEST), open_samples(job)
    use = Use.model_validate(options["use"])
    use.check(options["dataset"], {name: field.shape for name, field in samples.fields.items()})
    # Not tied to the device: a job that moves between kinds of node must still get to its end.
    work = job.folder.work / f"{job.inputs_digest[:16]}-{options['batch_size']}"
    # What is run is what the config names, and never what a stored file does.
    network = restored(use.model, model)
    request = Request(
        experiment=options["experiment"],
        dataset=options["dataset"],
        settings=use.infer,
        network=network.to(device),
        device=device,
        trained_on=model.origin,
        samples=samples,
        origin=Origin(**samples.attributes, geometry=job.settings["geometry"]),
        splits={name: open_samples(job, name) for name in samples.splits} if use.training else None,
        tasks=job.task_folders(),
        folder=job.folder.path,
        sweeps=Sweeps(work, f"infer {options['dataset']}", job.pace, job.guard),
        guard=job.guard,
    )
    paths = model_module(use.model.name, "inference", imported).infer(request)
    if RECONSTRUCTION in request.tasks:
        # Beside the results, so that the report has it.
        paths.append(job.folder.path / FIGURE)
        with durable.replacing(paths[-1], job.guard) as aside:
            shutil.copyfile(request.tasks[RECONSTRUCTION] / FIGURE, aside)
    rounding = describe_device(device, use.infer.computes_in)
    rounding |= {"batch_size": options["batch_size"]}
    return Outcome(dict.fromkeys(paths), rounding=rounding)
