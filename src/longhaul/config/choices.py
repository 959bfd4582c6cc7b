"""The models, steps and simulations that a config may name.

Each is a union of the built-in classes. Plugins are loaded only for a name that is not among those.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    BeforeValidator,
    Discriminator,
    PlainSerializer,
    SerializationInfo,
    TypeAdapter,
    WrapValidator,
)

from longhaul import registry
from longhaul.config.messages import suggestion
from longhaul.errors import LonghaulError
from longhaul.models.settings import InferSettings, ModelSettings, Simulation
from longhaul.models.spec import ModelSpec, config_name
from longhaul.models.stage_step import StageStep
from longhaul.prepare.step import AddingStep, Step
from longhaul.prepare.user_step import UserStep
from longhaul.schema import PLUGIN_VERSION, Settings
from longhaul.usercode.settings import ByName, UserCode, is_reference

Kinds = Iterable[type[Settings]]


@dataclass(frozen=True, eq=False)
class _Choice:
    key: str  # the setting that holds the name
    of_a_model: Callable[[ModelSpec], Kinds]
    general: tuple[type[Settings], ...] = ()  # those that belong to no model
    shorthand: Callable[[Any], Any] = lambda given: given

    def annotation(self) -> Any:
        kinds = self._kinds(registry.built_in_models().values())
        built_in = {config_name(kind) for kind in kinds if not issubclass(kind, UserCode)}

        def validate(given: Any, handler: Callable[[Any], Any]) -> Any:
            name = (
                given.get(self.key) if isinstance(given, dict) else getattr(given, self.key, None)
            )
            if not isinstance(name, str) or name in built_in or is_reference(name):
                return handler(given)
            return self._from_a_plugin(name, given)

        return Annotated[
            self._union(kinds),
            WrapValidator(validate),
            BeforeValidator(self.shorthand),
            PlainSerializer(_dump),
        ]

    def _from_a_plugin(self, name: str, given: Any) -> Any:
        kinds = self._kinds(registry.models().values())
        named = {config_name(kind): kind for kind in kinds if not issubclass(kind, UserCode)}
        if name not in named and (faults := registry.plugins().faults):
            if name in faults:
                raise ValueError(f"cannot be {name}. {faults[name]}")
            causes = ". ".join(faults.values())
            raise ValueError(f"cannot be {name}. {suggestion(name, named)} {causes}")
        if name in named and isinstance(given, dict):
            given, installed = dict(given), named[name].PLUGIN_VERSION
            # A job's settings name the version that its key was made with.
            if (planned := given.pop(PLUGIN_VERSION, installed)) != installed:
                raise LonghaulError(
                    f"The plugin that provides {name} has changed since this job was planned, "
                    f"from {planned} to {installed}. Run the same command again."
                )
        return _adapter(self._union, kinds).validate_python(given)

    def _kinds(self, specs: Iterable[ModelSpec]) -> tuple[type[Settings], ...]:
        return (*self.general, *(kind for spec in specs for kind in self.of_a_model(spec)))

    def _union(self, kinds: tuple[type[Settings], ...]) -> Any:
        takes_user_code = any(issubclass(kind, UserCode) for kind in kinds)
        picker = ByName(self.key) if takes_user_code else Discriminator(self.key)
        return Annotated[reduce(operator.or_, kinds), picker]


@cache
def _adapter(union: Callable[..., Any], kinds: tuple[type[Settings], ...]) -> TypeAdapter[Any]:
    return TypeAdapter(union(kinds))


def _dump(settings: Settings, info: SerializationInfo) -> Any:
    """By its own class, which the union does not have if it is a plugin's."""
    version = {PLUGIN_VERSION: settings.PLUGIN_VERSION} if settings.PLUGIN_VERSION else {}
    return settings.model_dump(mode=info.mode) | version


def _named_step(given: Any) -> Any:
    """Users write `- fftshift` or `- bin: {factor: 2}`."""
    if isinstance(given, str):
        return {"step": given}
    if isinstance(given, dict) and "step" not in given:
        name, parameters = next(iter(given.items()), (None, None))
        if len(given) != 1 or not isinstance(parameters, dict | None):
            raise ValueError("must be one step with its settings under it, as in bin: {factor: 2}")
        return (parameters or {}) | {"step": name}
    return given


def _named_model(given: Any) -> Any:
    if isinstance(given, dict) and "name" not in given:
        raise ValueError("does not say which kind it is. Add 'name'")
    if not isinstance(given, str | dict | Settings):
        raise ValueError(f"must be a name, or a group of keys and values, not {given!r}")
    return {"name": given} if isinstance(given, str) else given


def _sample_steps(spec: ModelSpec) -> Kinds:
    """Those that never read a file or a task, and so may also be listed under an experiment."""
    return (
        step
        for step in spec.steps
        if (step.arrays, step.tasks) == (Step.arrays, Step.tasks)
        and not issubclass(step, StageStep | AddingStep)
    )


if TYPE_CHECKING:
    AnyStep = Step
    SampleStep = Step
    AnySimulation = Simulation
    AnyModel = ModelSettings
    AnyInference = InferSettings
else:
    _GENERAL = (*registry.GENERAL_STEPS, UserStep)
    AnyStep = _Choice("step", lambda spec: spec.steps, _GENERAL, _named_step).annotation()
    SampleStep = _Choice("step", _sample_steps, _GENERAL, _named_step).annotation()
    AnySimulation = _Choice("name", lambda spec: spec.simulations).annotation()
    AnyModel = _Choice("name", lambda spec: [spec.settings], (), _named_model).annotation()
    _INFERENCES = [spec.settings.INFER for spec in registry.built_in_models().values()]
    AnyInference = Annotated[reduce(operator.or_, _INFERENCES), PlainSerializer(_dump)]
