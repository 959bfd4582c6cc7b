"""A trained model's file: its weights, and how its frames were prepared and measured."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from longhaul.config.dataset import Recipe
from longhaul.config.models import ModelChoice
from longhaul.errors import LonghaulError
from longhaul.models import model_module
from longhaul.models.settings import ModelSettings
from longhaul.prepare.origin import Origin
from longhaul.prepare.step import UnfitError, describe
from longhaul.store.versions import stamp, unstamp
from longhaul.training.model import Model, Weights
from longhaul.training.tensors import load_tensors, save_tensors

__all__ = ["load_model"]

VERSION = 1


@runtime_checkable
class _TakesAnySize(Protocol):
    def predict(self, images: NDArray[Any]) -> tuple[NDArray[Any], ...]: ...


@dataclass(frozen=True)
class TrainedModel:
    settings: ModelSettings
    shapes: dict[str, tuple[int, ...]]  # of the prepared samples' fields
    origin: Origin
    epoch: int
    weights: Weights

    def network(self) -> Model:
        """The torch module, on the CPU and ready to evaluate. It takes prepared samples."""
        network: Model = model_module(self.settings.name, "network").build(
            self.settings, self.shapes
        )
        network.load_state_dict(self.weights)
        return network.eval()

    @torch.inference_mode()
    def predict(self, raw_frames: ArrayLike) -> tuple[NDArray[Any], ...]:
        """The network's outputs for a stack of samples. Frames are prepared as in training."""
        frames, network, outputs = np.asarray(raw_frames), self.network(), []
        if isinstance(network, _TakesAnySize):
            return network.predict(frames)
        shape = self.origin.raw_frame_shape or self.shapes[network.fields[0]]
        if frames.shape[1:] != shape or not len(frames):
            raise LonghaulError(
                f"The model was trained on samples of {describe(shape)}, and these are "
                f"{describe(frames.shape)}. Pass a stack of such samples."
            )
        steps = Recipe.model_validate({"prepare": self.origin.frame_steps}).frame_steps
        batch_size = self.settings.INFER().batch_size
        for start in range(0, len(frames), batch_size):
            batch = frames[start : start + batch_size]
            for step in steps:
                try:
                    batch = step.apply(batch)
                except UnfitError as error:
                    raise LonghaulError(f"The model's {step.step} step: {error}.") from None
            outputs.append(network(torch.from_numpy(batch.astype(np.float32))))
        return tuple(torch.cat(pieces).numpy() for pieces in zip(*outputs, strict=True))


def save_model(path: Path, model: TrainedModel, guard: Callable[[], None]) -> None:
    record = {
        "model": model.settings.model_dump(mode="json"),
        "shapes": {name: list(shape) for name, shape in model.shapes.items()},
        "origin": model.origin.model_dump(mode="json"),
        "epoch": model.epoch,
        "weights": model.weights,
    }
    save_tensors(path, stamp("model", VERSION) | record, guard)


def load_model(path: str | Path) -> TrainedModel:
    """Read a model.pt or a last.pt."""
    path = Path(path)
    stored = load_tensors(path)
    if stored is None:
        raise LonghaulError(f"{path} is damaged. Delete it, and run snakemake to make it again.")
    record = unstamp(stored, "model", VERSION, path)
    return TrainedModel(
        ModelChoice.model_validate({"model": record["model"]}).model,
        {name: tuple(shape) for name, shape in record["shapes"].items()},
        Origin.model_validate(record["origin"]),
        record["epoch"],
        record["weights"],
    )
