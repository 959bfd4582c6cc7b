"""Loading the models that installed packages add through an entry point."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from longhaul import durable
from longhaul.models.settings import MEASURED, ModelSettings
from longhaul.models.spec import ModelSpec, config_name
from longhaul.models.stage_step import StageStep
from longhaul.prepare.step import Step
from longhaul.schema import checksum
from longhaul.stage import BUILT_IN, Stage
from longhaul.store.folders import RESERVED_FOLDERS

GROUP = "longhaul.models"
# A stage's name is also that of a Snakemake rule, and of a folder in the store. It has no
# underscore, so that it cannot be the name of a target, such as train_<experiment>.
STAGE_NAME = re.compile(r"[a-z][a-z0-9]*")
# Rules and targets that are not stages.
RESERVED = {"all", "file", "folder", "publish", "report"}


@dataclass
class Plugins:
    """Both are by the name of the entry point, which is that of its model."""

    models: dict[str, ModelSpec] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # why it cannot be used


@cache
def entry_points() -> list[metadata.EntryPoint]:
    return sorted(metadata.entry_points(group=GROUP), key=lambda each: (each.name, each.value))


def load_plugins(built_in: Iterable[ModelSpec], general_steps: Sequence[type[Step]]) -> Plugins:
    """A plugin that fails, or whose names are taken, is left out and spoils no other."""
    ours = {name for spec in built_in for name in _names(spec)}
    ours |= {f"step {config_name(step)}" for step in general_steps}
    ours |= {f"stage {name}" for name in (*BUILT_IN, *RESERVED_FOLDERS, *RESERVED)}
    ours |= {f"role {role}" for role in ("samples", "model", MEASURED)} | {"results suffix .export"}
    found, loaded = Plugins(), []
    for entry in entry_points():
        try:
            spec = _checked(entry)
            loaded.append((entry, spec, _names(spec), _fingerprint(entry)))
        except (Exception, SystemExit) as error:  # Importing it may raise anything.
            cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
            found.faults[entry.name] = (
                f"{_title(entry)} cannot be loaded ({cause}). Repair or uninstall it"
            )
    for entry, spec, names, fingerprint in loaded:
        others = [
            ("longhaul", ours),
            *((_package(e), n) for e, _, n, _ in loaded if e is not entry),
        ]
        if clashes := [(owner, min(names & taken)) for owner, taken in others if names & taken]:
            owner, name = clashes[0]
            found.faults[entry.name] = (
                f"{_title(entry)} has the {name}, and so has {owner}. Rename it, or uninstall one"
            )
        elif entry.name not in found.faults:
            for kind in spec.settings_classes:
                kind.PLUGIN_VERSION = fingerprint
            found.models[entry.name] = spec
    return found


def _checked(entry: metadata.EntryPoint) -> ModelSpec:
    spec = entry.load()
    if not isinstance(spec, ModelSpec) or not issubclass(spec.settings, ModelSettings):
        raise TypeError(f"{entry.value} must be a ModelSpec, whose settings are ModelSettings")
    if {spec.name, config_name(spec.settings)} != {entry.name}:
        raise ValueError(f"the model and its settings must have the name {entry.name}")
    for stage in spec.stages:
        _check_stage(stage)
    return spec


def _check_stage(stage: Stage) -> None:
    if not STAGE_NAME.fullmatch(stage.name):
        raise ValueError(f"the stage {stage.name!r} must be named with a-z and 0-9 only")
    if stage.results_suffix and not re.fullmatch(r"\.[a-z0-9_]+", stage.results_suffix):
        raise ValueError(f"the results_suffix of {stage.name} must be a dot and a word")
    if stage.distributed or not stage.deterministic:
        raise ValueError(f"the stage {stage.name} must be deterministic, and not distributed")


def _names(spec: ModelSpec) -> set[str]:
    return {
        f"model {spec.name}",
        *(f"step {config_name(step)}" for step in spec.steps),
        *(f"simulation {config_name(simulation)}" for simulation in spec.simulations),
        *(f"stage {stage.name}" for stage in spec.stages),
        *(f"results suffix {s.results_suffix}" for s in spec.stages if s.results_suffix),
        *(f"role {step.ROLE}" for step in spec.steps if issubclass(step, StageStep)),
    }


def _fingerprint(entry: metadata.EntryPoint) -> str:
    """The package's version and a digest of its source, since an editable install changes alone."""
    top = sys.modules[entry.module.partition(".")[0]]
    folders = [Path(folder) for folder in getattr(top, "__path__", ())]
    sources = {p.relative_to(f).as_posix(): p for f in folders for p in f.rglob("*.py")}
    sources = sources or {"": Path(str(top.__file__))}
    # An editor's lock file may end in .py, and is a dangling link.
    digests = {name: durable.file_digest(path) for name, path in sources.items() if path.is_file()}
    return f"{entry.dist.version if entry.dist else 0}+{checksum(digests)[:12]}"


def _package(entry: metadata.EntryPoint) -> str:
    return f"the package {entry.dist.name if entry.dist else entry.module}"


def _title(entry: metadata.EntryPoint) -> str:
    return f"The plugin {entry.name} of {_package(entry)}"
