"""Looking up models and their stages by name: the built-in ones, and those of plugins."""

import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache

import longhaul.models
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.models.plugins import Plugins, entry_points, load_plugins
from longhaul.models.spec import ModelSpec
from longhaul.prepare.images import Bin, Cast, Crop, FftShift, Resize, Threshold
from longhaul.prepare.step import Step
from longhaul.stage import BUILT_IN, Stage
from longhaul.usercode.settings import UserCode, is_reference

# The steps that belong to no model.
GENERAL_STEPS: tuple[type[Step], ...] = (Crop, Bin, Resize, FftShift, Threshold, Cast)


@cache
def built_in_models() -> Mapping[str, ModelSpec]:
    """Each folder in `longhaul.models` declares one."""
    folders = (each.name for each in pkgutil.iter_modules(longhaul.models.__path__) if each.ispkg)
    specs: list[ModelSpec] = [import_object(f"longhaul.models.{name}:MODEL") for name in folders]
    return {spec.name: spec for spec in specs}


@cache
def plugins() -> Plugins:
    """This imports every plugin, so call it only once the built-in models have been searched."""
    return load_plugins(built_in_models().values(), GENERAL_STEPS)


def models() -> Mapping[str, ModelSpec]:
    """The built-in models, and those of the plugins that can be loaded."""
    return {**built_in_models(), **plugins().models}


def model(name: str) -> ModelSpec:
    """By its name in a config, which is `file.py:name` for a user's module."""
    built_in = built_in_models()
    if is_reference(name):
        return next(spec for spec in built_in.values() if issubclass(spec.settings, UserCode))
    if found := built_in.get(name) or plugins().models.get(name):
        return found
    fault = plugins().faults.get(name)
    raise LonghaulError(
        f"{fault}." if fault else f"The model {name} is not installed. Install its package."
    )


def name_clash(name: str) -> str | None:
    """The error, if a plugin has the name of this built-in model."""
    is_taken = name in built_in_models() and any(name == entry.name for entry in entry_points())
    return plugins().faults[name] if is_taken else None


def models_for(steps: Iterable[Step]) -> list[ModelSpec]:
    """Those whose hooks apply to a dataset with these steps."""
    kinds = {type(step) for step in steps if step.PLUGIN_VERSION}
    installed = plugins().models.values() if kinds else ()
    return [*built_in_models().values(), *(spec for spec in installed if kinds & {*spec.steps})]


def stages() -> Mapping[str, Stage]:
    """The built-in stages and those that models bring, in the order of listings."""
    return _with_built_in_stages(models().values())


def stage(name: str) -> Stage:
    """As `stages()[name]`, but it imports no more models than it has to."""
    if found := BUILT_IN.get(name) or _stages_without_plugins().get(name) or stages().get(name):
        return found
    faults = "".join(f" {fault}." for fault in plugins().faults.values())
    raise LonghaulError(
        f"No model that is installed here has the stage {name}.{faults or ' Install its package.'}"
    )


def stage_version(name: str, scope: str = "") -> int:
    """`scope` is a model's name, or a kind of dataset."""
    declared = stage(name)
    scoped = declared.scoped_versions.get(scope, 0)
    if scope and not scoped and declared.versioned_by_model:
        scoped = model(scope).stage_versions.get(name, 0)
    return max(declared.version, scoped)


@cache
def _stages_without_plugins() -> Mapping[str, Stage]:
    return _with_built_in_stages(built_in_models().values())


def _with_built_in_stages(specs: Iterable[ModelSpec]) -> dict[str, Stage]:
    # A model's stages read a dataset's files, and `prepare` reads their outputs.
    ordered = list(BUILT_IN.values())
    place = ordered.index(BUILT_IN["prepare"])
    ordered[place:place] = (stage for spec in specs for stage in spec.stages)
    return {stage.name: stage for stage in ordered}
