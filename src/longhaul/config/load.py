"""From config files to checked settings."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from longhaul.config.dataset import order_fault
from longhaul.config.layers import Layer, overlay, read_layer
from longhaul.config.messages import Location, blame, dotted, explain, suggestion
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError


def load_config(files: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """Lay the files over each other in order, and `overrides` (from --config) over them all."""
    layers = [read_layer(Path(file)) for file in files]
    if overrides:
        layers.append(Layer("--config", dict(overrides)))
    values: dict[str, Any] = reduce(overlay, (layer.values for layer in layers), {})
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise LonghaulError(explain(error, Config, layers)) from None
    for location, complaint in _broken_references(config):
        raise LonghaulError(f"{blame(layers, location)}: {dotted(location)} {complaint}")
    return config


def _broken_references(config: Config) -> Iterator[tuple[Location, str]]:
    for name, experiment in config.experiments.items():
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
        data = config.datasets[experiment.dataset]
        if fault := order_fault((*data.prepare, *experiment.prepare), experiment.while_loading):
            yield ("experiments", name), f"{fault}."
        for key_name in () if data.reference else ("fields", "split"):
            if not getattr(data, key_name):
                location = ("datasets", experiment.dataset, key_name)
                yield location, f"is missing, and experiments.{name} trains on it. Add it."


def _broken_descent(config: Config, name: str) -> str | None:
    line, parent = [name], config.experiments[name].train.parent
    if parent and parent not in config.experiments:
        others = set(config.experiments) - {name}
        cure = suggestion(parent, others) if others else "Add it."
        return f"names {parent}, which is no experiment. {cure} For a file, write ./{parent}."
    while parent in config.experiments and parent not in line:
        line.append(parent)
        parent = config.experiments[parent].train.parent
    if parent == name:
        return f"goes round in a circle: {' → '.join([*line, name])}. Remove one of these links."
    return None
