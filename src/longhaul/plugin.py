"""The names that a plugin imports. docs/extending.md shows how to use them."""

from typing import TYPE_CHECKING, Any

from longhaul.importing import import_object
from longhaul.job import Outcome
from longhaul.models.hooks import DatasetHooks
from longhaul.models.settings import InferSettings, ModelSettings, Simulation
from longhaul.models.spec import ModelSpec
from longhaul.models.stage_step import StageStep, StepJob, StepTask
from longhaul.prepare.step import FieldStep, Step, UnfitError
from longhaul.stage import Stage

if TYPE_CHECKING:
    from longhaul.models.graph import Graph
    from longhaul.models.request import Request
    from longhaul.training.model import Model

__all__ = [
    "DatasetHooks",
    "FieldStep",
    "Graph",
    "InferSettings",
    "Model",
    "ModelSettings",
    "ModelSpec",
    "Outcome",
    "Request",
    "Simulation",
    "Stage",
    "StageStep",
    "Step",
    "StepJob",
    "StepTask",
    "UnfitError",
]

# These import torch, which planning must not wait for.
_WITH_TORCH = {
    "Graph": "longhaul.models.graph",
    "Model": "longhaul.training.model",
    "Request": "longhaul.models.request",
}


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_object(f"{_WITH_TORCH[name]}:{name}")
