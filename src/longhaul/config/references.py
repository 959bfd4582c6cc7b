"""Checking that the datasets and experiments which a config names are there, and fit together."""

import re
from collections.abc import Mapping
from functools import partial

from longhaul import registry
from longhaul.config.limits import MOST_ANCESTORS
from longhaul.config.messages import ErrorText, Faults, Location, no_dataset, suggestion
from longhaul.config.run_references import broken_run_references
from longhaul.config.settings import Config, ExperimentSettings
from longhaul.config.steps import order_fault
from longhaul.prepare.origin import geometry_conflict
from longhaul.schema import flattened
from longhaul.store.redaction import looks_secret
from longhaul.usercode.settings import each_in

# A language model's special tokens, and the key of an entry in a dict or a file.
NO_CREDENTIAL = re.compile(
    r"(pad|[be]os|unk|cls|sep|mask)_token=.*|(\w+_)?key=[a-z_/]+\d?", re.DOTALL
)


def broken_references(config: Config) -> Faults:
    for name, each in config.experiments.items():
        for dataset in each.datasets:
            if dataset not in config.datasets:
                problem = partial(no_dataset, dataset, config.datasets)
                yield ("experiments", name, "dataset"), problem
    yield from broken_run_references(config)
    yield from _stored_credentials(config)
    trained = config.with_models
    for name, experiment in trained.items():
        if clash := registry.name_clash(experiment.model.name):
            yield ("experiments", name, "model"), f"is ambiguous. {clash}."
        yield from _in_data(config, name, experiment)
        if fault := _init_from_fault(config, trained, name):
            yield ("experiments", name, "train", "init_from"), fault
        if experiment.train.init_weights and not experiment.train.init_from:
            fault = "chooses among the weights of init_from, which is not set. Set it."
            yield ("experiments", name, "train", "init_weights"), fault


def _stored_credentials(config: Config) -> Faults:
    """Reject secrets in `params` of models and steps, which are stored without redaction."""
    stored: dict[Location, object] = {
        ("datasets", n): d.prepare for n, d in config.datasets.items()
    }
    for name, each in config.with_models.items():
        stored["experiments", name] = (each.model, each.prepare, each.while_loading)
    fix = "Read it from os.environ in your code or, if it is no secret, list it in `public`."
    for where, own in ((place, code) for place in stored for code in each_in(stored[place])):
        for key, value in flattened(own.params).items():
            name = key.rpartition(".")[2]
            is_harmless = name in config.public or NO_CREDENTIAL.fullmatch(f"{name}={value}")
            if isinstance(value, str) and looks_secret(name) and not is_harmless:
                yield where, f"gives {own.reference} its {key}, which results/ would hold. {fix}"


def _in_data(config: Config, name: str, experiment: ExperimentSettings) -> Faults:
    inference = ("experiments", name, "infer", "datasets")
    for other in experiment.infer.datasets:
        if other not in config.datasets:
            yield inference, partial(no_dataset, other, config.datasets)
        elif other in experiment.datasets:
            fix = "List only further scans."
            yield inference, f"names {other}, which the model trains on and is always run on. {fix}"
    known = {each: config.datasets[each] for each in experiment.datasets if each in config.datasets}
    for dataset, data in known.items():
        if fault := order_fault((*data.prepare, *experiment.prepare), experiment.while_loading):
            yield ("experiments", name), f"{fault}."
        inputs = {field for choice in experiment.model.inputs for field in choice}
        for step in data.prepare:
            if step.tasks() and (changed := inputs.intersection(step.writes)):
                yield (
                    ("datasets", dataset, "prepare"),
                    (
                        f"has {step.step}, which reads a stage's outputs, so it runs only "
                        f"for training. It may not write {min(changed)}, an input of "
                        f"experiments.{name}."
                    ),
                )
        for key, given in (("fields", data.fields or data.python), ("split", data.split)):
            if not (given or data.reference or data.from_shards or data.generator):
                location = ("datasets", dataset, key)
                yield location, f"is missing, and experiments.{name} trains on it. Add it."
    if conflict := geometry_conflict({each: data.geometry for each, data in known.items()}):
        yield ("experiments", name, "dataset"), f"names scans that differ: {conflict}."


def _init_from_fault(
    config: Config, trained: Mapping[str, ExperimentSettings], name: str
) -> ErrorText | None:
    line, parent = [name], trained[name].train.parent
    if parent and parent not in config.experiments:
        return partial(_no_parent, config, name, parent)
    if parent and parent not in trained:
        return f"names {parent}, which has no model. Name an experiment that has one."
    while parent and parent in trained and parent not in line:
        if len(line) > MOST_ANCESTORS:
            return (
                f"goes back through over {MOST_ANCESTORS} experiments. Start one of them from a "
                "model.pt in results/."
            )
        line.append(parent)
        parent = trained[parent].train.parent
    if parent == name:
        return f"goes round in a circle: {' → '.join([*line, name])}. Remove one of these links."
    return None


def _no_parent(config: Config, name: str, parent: str) -> str:
    if points := config.sweeps.get(parent):
        return f"names {parent}, which is a sweep. Name one of its points, such as {points[0]}."
    fix = suggestion(parent, config.experiments.keys() - {name})
    return f"names {parent}, which is no experiment. {fix} For a file, write ./{parent}."
