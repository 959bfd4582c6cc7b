"""A trained model's file: its weights, and how its frames were prepared and measured."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from longhaul import registry
from longhaul.config.dataset import Recipe
from longhaul.config.messages import dotted, explain
from longhaul.config.models import ModelChoice
from longhaul.durable import file_digest
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.models.live import LiveImage, LiveRequest
from longhaul.models.settings import InferSettings, ModelSettings
from longhaul.models.spec import ModelSpec
from longhaul.paths import local_path
from longhaul.prepare.detector import Detector
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import FRAMES, VALID, Batch, Shape
from longhaul.prepare.step import FieldStep, UnfitError, describe
from longhaul.schema import PLUGIN_VERSION
from longhaul.store.versions import stamp, unstamp
from longhaul.training.model import FILE_KIND, FILE_VERSION, Model, Weights
from longhaul.training.tensors import load_tensors, save_tensors
from longhaul.usercode.finding import find
from longhaul.usercode.running import running_from
from longhaul.usercode.settings import UserCode, split

__all__ = ["load_model"]

Kind = TypeVar("Kind")


class UnnamedCodeError(LonghaulError):
    """The model needs user code that the caller has not allowed with `code=`."""

    def __init__(self, reference: str, allowed: Sequence[str]) -> None:
        super().__init__(reference, allowed)
        self.reference, self._allowed = reference, allowed

    def __str__(self) -> str:
        return (
            f"The model needs the code {self.reference}, which is run only if you allow it. If "
            f"you trust it, name it: load_model(path, code={[*self._allowed, self.reference]!r})."
        )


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
    # The user code that the caller has allowed. No other code that the file names is run.
    allowed: tuple[str, ...] = ()
    allow_edited: bool = False

    def network(self) -> torch.nn.Module:
        """The torch module, on the CPU and ready to evaluate. It takes prepared samples."""
        return self.built().unwrapped()

    @torch.no_grad()
    def predict(self, raw_frames: ArrayLike) -> tuple[NDArray[Any], ...]:
        """The network's outputs for a stack of samples. Frames are prepared as in training."""
        frames, network, outputs = np.asarray(raw_frames), self.built(), []
        if isinstance(network, _TakesAnySize):
            return network.predict(frames)
        fields = network.input_fields
        if len(fields) > 1 or None in self.shapes.get(fields[0], [None]):
            raise LonghaulError(f"The model takes {' and '.join(fields)}. Use network().")
        takes_frames = fields[0] == FRAMES
        shape = self.origin.raw_frame_shape if takes_frames else self.shapes[fields[0]]
        if takes_frames and not (shape or self.origin.frame_steps):
            shape = self.shapes[FRAMES]
        if frames.shape[1:] != (shape or frames.shape[-2:]) or not len(frames):
            raise _misshapen(shape, frames)
        steps = [self._permitted(step) for step in self.frame_steps] if takes_frames else []
        batch_size, detector = self.settings.INFER().batch_size, takes_frames and self.detector
        for start in range(0, len(frames), batch_size):
            batch, valid = frames[start : start + batch_size], None
            if detector:
                batch, valid = detector.screened(batch)
            sample = {FRAMES: batch} if valid is None else {FRAMES: batch, VALID: valid}
            for step, root in steps:
                sample = _applied(step, root, sample)
            batch, valid = sample[FRAMES], sample.get(VALID)
            if not shape and batch.shape[1:] != self.shapes[FRAMES]:
                raise _misshapen(self.shapes[FRAMES], batch)
            kind = np.complex64 if batch.dtype.kind == "c" else np.float32
            inputs = torch.from_numpy(batch.astype(kind))
            mask = None if valid is None else torch.from_numpy(valid)
            outputs.append(network.predict_batch(inputs, valid=mask))
        return tuple(torch.cat(pieces).numpy() for pieces in zip(*outputs, strict=True))

    def stitcher(self, mask: ArrayLike | None = None, **infer: Any) -> LiveImage:
        """An empty image, to which a scan's frames and positions are added as they come.

        `mask` is nonzero at the detector's bad pixels. The rest are the settings under `infer`.
        """
        try:
            settings = self.settings.INFER.model_validate(infer)
        except ValidationError as error:
            place, problem = explain(error, self.settings.INFER)
            raise LonghaulError(f"stitcher: {dotted(place)} {problem}") from None
        request = self.live_request(settings, torch.device("cpu"))
        return self.live(replace(request, masked=None if mask is None else np.asarray(mask) != 0))

    @property
    def live(self) -> type[LiveImage]:
        """The class of its `LiveImage`."""
        if not (name := registry.model(self.settings.name).live):
            raise LonghaulError(
                f"The model {self.settings.name} does not stitch a scan. Use `snakemake infer_…`, "
                "or predict() in a script."
            )
        kind: type[LiveImage] = import_object(name)
        return kind

    def live_request(self, settings: InferSettings, device: torch.device) -> LiveRequest[Any]:
        """For a scan whose positions have the training's `axes`."""
        _ = self.live  # It raises for another kind of model, and is slow to import.
        try:
            self.settings.check_inference(settings, dict(self.shapes))
        except UnfitError as error:
            raise LonghaulError(f"infer.{error}.") from None
        origin = self.origin.model_dump(include={"axes", "raw_frame_shape"})
        return LiveRequest(
            model=self.settings,
            settings=settings,
            network=self.built().to(device),
            device=device,
            trained_on=self.origin,
            origin=Origin(grid=(), **origin),
            steps=[partial(_applied, *self._permitted(step)) for step in self.frame_steps],
            measured=len(self.measured_steps),
        )

    @property
    def measured_steps(self) -> tuple[FieldStep, ...]:
        """The first of `frame_steps`, which give a frame as the training's probe would."""
        steps, probes = self.frame_steps, self.origin.probes
        if not probes:
            return self.settings.measured_steps(steps) or ()
        raw: Shape = self.origin.raw_frame_shape or probes[0].shape[1:]
        shapes = [raw]
        for step in steps:
            shapes.append(step.shape_after(shapes[-1]))
        # The file does not say where the probe was fitted. A user's step may not keep the counts.
        places = [
            n
            for n, shape in enumerate(shapes)
            if shape == probes[0].shape[1:] and not (n and isinstance(steps[n - 1], UserCode))
        ]
        return steps[: max(places, default=len(steps))]

    @property
    def frame_steps(self) -> tuple[FieldStep, ...]:
        """The steps from a raw frame to a prepared one. A plugin may have been upgraded since."""
        steps = [
            {key: value for key, value in step.items() if key != PLUGIN_VERSION}
            for step in self.origin.frame_steps
        ]
        try:
            return Recipe.model_validate({"prepare": steps}).frame_steps
        except ValidationError:
            names = ", ".join(str(step.get("step")) for step in steps)
            raise LonghaulError(
                f"The model prepares frames with the steps {names}, which cannot all be loaded. "
                "Install the plugin that it was trained with."
            ) from None

    @property
    def detector(self) -> Detector | None:
        """Finds the missing pixels in raw frames, if the model was trained on a scan."""
        if self.origin.detector:
            return self.origin.detector.at_any_flux()
        return Detector() if registry.model(self.settings.name).masks_missing_pixels else None

    def built(self) -> Model:
        """The trainer's `Model`. Unlike in `network()`, a user's module is still wrapped."""
        settings, root = self._permitted(self.settings)
        with running_from(root, keep=True):
            return restored(settings, self)

    def _permitted(self, settings: Kind) -> tuple[Kind, Path | None]:
        """The settings with the caller's code in place of the stored reference, and its folder."""
        if not isinstance(settings, UserCode):
            return settings, None
        stored = settings.reference
        folders_named = [name for name in self.allowed if split(name)[1] == split(stored)[1]]
        if stored not in folders_named and len(folders_named) != 1:
            raise UnnamedCodeError(stored, self.allowed)
        reference = stored if stored in folders_named else folders_named[0]
        found = find(settings.model_copy(update={settings.KEY: reference, "code": ()}), Path())
        digests = settings.code.values() if isinstance(settings.code, dict) else ()
        edited = [str(path) for path in found.files.values() if file_digest(path) not in digests]
        if edited and not self.allow_edited:
            raise LonghaulError(
                f"{edited[0]} has changed since the model was trained, so its weights may give "
                "other results. Undo the edit, or accept it: allow_edited=True, or --allow-edited."
            )
        return settings.planned_as(found.reference, {}), found.root


def _applied(step: FieldStep, root: Path | None, batch: Batch) -> Batch:
    """Runs a step on a batch's frames, and on their valid pixels if it has those."""
    try:
        with running_from(root, keep=True) if isinstance(step, UserCode) else nullcontext():
            if VALID not in batch:
                return batch | {FRAMES: step.apply(batch[FRAMES])}
            frames, valid = step.apply_to_frames(batch[FRAMES], batch[VALID])
    except UnfitError as error:
        raise LonghaulError(f"The model's {step.step} step: {error}.") from None
    return batch | {FRAMES: frames, VALID: valid}


def _misshapen(shape: tuple[int, ...], given: NDArray[Any]) -> LonghaulError:
    return LonghaulError(
        f"The model was trained on samples of {describe(shape)}, and these are "
        f"{describe(given.shape)}. Pass a stack of such samples."
    )


def restored(settings: ModelSettings, model: TrainedModel) -> Model:
    """Build the network from these settings, and load the model's weights into it."""
    network: Model = import_object(registry.model(settings.name).build)(settings, model.shapes)
    try:
        network.load_state_dict(model.weights)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip(". \t")[:200]
        raise LonghaulError(
            f"The stored weights do not fit {settings.name} ({cause}). Use the code that they "
            "were trained with, or train again."
        ) from None
    return network.eval()


def save_model(path: Path, model: TrainedModel, guard: Callable[[], None]) -> None:
    record = {
        "model": model.settings.model_dump(mode="json"),
        "shapes": {name: list(shape) for name, shape in model.shapes.items()},
        "origin": model.origin.model_dump(mode="json"),
        "epoch": model.epoch,
        "weights": model.weights,
    }
    save_tensors(path, stamp(FILE_KIND, FILE_VERSION) | record, guard)


def load_model(
    path: str | Path, code: str | Sequence[str] = (), *, allow_edited: bool = False
) -> TrainedModel:
    """Read a model.pt or a last.pt. `code` names the user's code that it may run, as configs do."""
    path = local_path(path)
    allowed = (code,) if isinstance(code, str) else tuple(code)
    try:
        stored = load_tensors(path)
    except OSError as error:
        raise LonghaulError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    # If the file holds anything but a model, one of these lookups fails.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if stored.get("format") == f"longhaul-{FILE_KIND}":
            record = unstamp(stored, FILE_KIND, FILE_VERSION, path)
            spec = _spec_for(path, record["model"]["name"])
            if migrate := spec.migrations.get(stored["format_version"]):
                migrated = import_object(migrate)(record["model"], record["weights"])
                record["model"], record["weights"] = migrated
            settings = ModelChoice.model_validate({"model": record["model"]}).model
            shapes = {name: tuple(shape) for name, shape in record["shapes"].items()}
            weights, origin = record["weights"], Origin.model_validate(record["origin"])
            if shapes and isinstance(weights, dict) and all(isinstance(n, str) for n in weights):
                return TrainedModel(
                    settings, shapes, origin, record["epoch"], weights, allowed, allow_edited
                )
    raise LonghaulError(
        f"{path} is damaged, or is no longhaul model. Name a training's model.pt; if it is one, "
        "`longhaul verify` has it made again."
    )


def _spec_for(path: Path, name: str) -> ModelSpec:
    try:
        return registry.model(name)
    except LonghaulError as error:
        raise LonghaulError(f"{path} cannot be opened. {error}") from None
