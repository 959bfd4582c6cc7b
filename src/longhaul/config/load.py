"""From config files to checked settings."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from longhaul.config.dataset import order_fault
from longhaul.config.layers import Layer, layer_of, overlay, read_layer
from longhaul.config.matrix import Expansion, expanded
from longhaul.config.messages import Location, explain, suggestion
from longhaul.config.paths import unusable_text
from longhaul.config.run_references import broken_run_references
from longhaul.config.sabath.translation import translate, with_manifests
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError


def load_config(files: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """Lay the files over each other in order, and `overrides` (from --config) over them all."""
    layers = [read_layer(Path(file)) for file in files]
    return config_of([*layers, layer_of("--config", overrides)] if overrides else layers)


def config_of(layers: Sequence[Layer]) -> Config:
    merged: dict[str, Any] = reduce(overlay, (layer.values for layer in layers), {})
    if fault := next(unusable_text(merged), None):
        raise LonghaulError(Expansion(layers, merged).message(*fault))
    layers = with_manifests(layers)
    whole = expanded(layers, reduce(overlay, (layer.values for layer in layers), {}))
    translate(whole)
    try:
        config = Config.model_validate(whole.values)
    except ValidationError as error:
        places = [details["loc"] for details in error.errors()]
        raise LonghaulError(whole.message(*explain(error, Config), places)) from None
    if faults := list(_broken_references(config)):
        raise LonghaulError(whole.message(*faults[0], [place for place, _ in faults]))
    return config


def _broken_references(config: Config) -> Iterator[tuple[Location, str]]:
    yield from broken_run_references(config)
    for name, experiment in config.with_models.items():
        references: list[tuple[Location, str]] = [(("dataset",), experiment.dataset)]
        references += [(("infer", "datasets"), other) for other in experiment.infer.datasets]
        for key, dataset in references:
            if dataset not in config.datasets:
                cure = suggestion(dataset, config.datasets) if config.datasets else "Add it."
                yield ("experiments", name, *key), f"names {dataset}, which is no dataset. {cure}"
        if experiment.dataset in experiment.infer.datasets:
            yield (
                ("experiments", name, "infer", "datasets"),
                (
                    f"names {experiment.dataset}, which the model trains on and is always run on. "
                    "List only further scans."
                ),
            )
        if complaint := _broken_descent(config, name):
            yield ("experiments", name, "train", "init_from"), complaint
        if (data := config.datasets.get(experiment.dataset)) is None:
            continue
        if fault := order_fault((*data.prepare, *experiment.prepare), experiment.while_loading):
            yield ("experiments", name), f"{fault}."
        for key_name in () if data.reference else ("fields", "split"):
            if not getattr(data, key_name) and not (data.python and key_name == "fields"):
                location = ("datasets", experiment.dataset, key_name)
                yield location, f"is missing, and experiments.{name} trains on it. Add it."


def _broken_descent(config: Config, name: str) -> str | None:
    trained = config.with_models
    line, parent = [name], trained[name].train.parent
    if parent and parent not in config.experiments:
        if points := config.sweeps.get(parent):
            return f"names {parent}, which is a sweep. Name one of its points, such as {points[0]}."
        others = set(config.experiments) - {name}
        cure = suggestion(parent, others) if others else "Add it."
        return f"names {parent}, which is no experiment. {cure} For a file, write ./{parent}."
    if parent and parent not in trained:
        return f"names {parent}, which has no model. Name an experiment that has one."
    while parent in trained and parent not in line:
        line.append(parent)
        parent = trained[parent].train.parent
    if parent == name:
        return f"goes round in a circle: {' → '.join([*line, name])}. Remove one of these links."
    return None
