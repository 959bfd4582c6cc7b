"""The model interface: all that the rest of longhaul knows about a model.

Planning imports these declarations, so they must not import torch, h5py or pandas. What needs
those is named as "module:function", and imported only by the job that calls it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from longhaul.models.hooks import DatasetHooks
from longhaul.models.settings import ModelSettings, Simulation
from longhaul.models.stage_step import RUNNER, SETTINGS, StageStep
from longhaul.prepare.step import Step
from longhaul.schema import Settings
from longhaul.stage import Stage


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a model's folder declares, as `MODEL` in its `__init__.py`."""

    name: str
    # The `model:` settings. The class also names the `infer:` settings, and checks the samples.
    settings: type[ModelSettings]
    # build(settings, shapes) returns the network, a `longhaul.training.model.Model`.
    build: str
    # infer(request) predicts, scores and draws, and returns the paths that it wrote.
    infer: str
    # The names of the network's outputs in an ONNX file.
    outputs: tuple[str, ...] = ("output",)
    # export(network, shapes) returns a `Graph`. By default, `predict_batch` is exported.
    export: str | None = None
    # live(request) returns a `LiveImage`, if the model stitches a scan. `longhaul watch` needs it.
    live: str | None = None

    # Any dataset may use these, whichever model trains on it.
    steps: tuple[type[Step], ...] = ()
    simulations: tuple[type[Simulation], ...] = ()
    hooks: DatasetHooks = field(default_factory=DatasetHooks)

    # Higher versions of `train` and `infer` for this model only: see `Stage.version`.
    stage_versions: Mapping[str, int] = field(default_factory=dict)
    # By an old format version of model.pt: migrate(settings, weights) returns both for today's.
    migrations: Mapping[int, str] = field(default_factory=dict)
    # `predict` masks a raw frame's missing pixels, even if the model's file names no detector.
    masks_missing_pixels: bool = False

    @property
    def settings_classes(self) -> tuple[type[Settings], ...]:
        return (self.settings, *self.steps, *self.simulations)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages of its steps, as a job runs them."""
        declared = (step.STAGE for step in self.steps if issubclass(step, StageStep))
        return tuple(replace(stage, run=RUNNER, settings=SETTINGS) for stage in declared)


def config_name(kind: type[Settings]) -> str:
    """The name by which a config chooses a step, a simulation or a model."""
    key = "step" if issubclass(kind, Step) else "name"
    names = get_args(kind.model_fields[key].annotation)
    if len(names) != 1 or not isinstance(names[0], str):
        raise TypeError(f'{kind.__name__} must declare its name, as in {key}: Literal["example"]')
    return names[0]
