"""From config files to checked settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from longhaul.config.layers import Layer, layer_of, merged, read_layer
from longhaul.config.matrix import Expansion
from longhaul.config.messages import explain, on_one_line
from longhaul.config.paths import unusable_text
from longhaul.config.reading import read_values
from longhaul.config.references import broken_references
from longhaul.config.sabath.translation import add_dataset_manifests, translate
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError


@on_one_line()
def load_config(files: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> Config:
    """Merge the files in order, and then `overrides`, which come from --config."""
    layers = [read_layer(Path(file)) for file in files]
    return config_of([*layers, layer_of("--config", overrides)] if overrides else layers)


@on_one_line()
def config_of(layers: Sequence[Layer]) -> Config:
    whole = Expansion(layers, merged(layers))
    if fault := next(unusable_text(whole.values), None):
        raise LonghaulError(whole.message(*fault))
    add_dataset_manifests(whole)
    whole.expand()
    translate(whole)
    try:
        config = Config.model_validate(whole.values)
    except ValidationError as error:
        locations = [details["loc"] for details in error.errors()]
        raise LonghaulError(whole.message(*explain(error, Config), locations)) from None
    if faults := list(broken_references(config)):
        location, problem = faults[0]
        text = problem if isinstance(problem, str) else problem()
        raise LonghaulError(whole.message(location, text, [each for each, _ in faults]))
    return config


def refuse_unread(of_snakemake: Sequence[str | Path], files: Sequence[str | Path]) -> None:
    """Raise if a Snakefile's `configfile:` has experiments, which would be silently ignored."""
    for file in {*map(os.path.realpath, of_snakemake)} - {*map(os.path.realpath, files)}:
        if read_values(Path(file)).keys() & {"datasets", "experiments"}:
            raise LonghaulError(
                f"{file} is named by `configfile:`, which longhaul does not read. Give it with "
                "--configfile, or load longhaul as a module with that config."
            )
