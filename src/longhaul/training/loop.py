"""The training loop. Stopped at any step and resumed, it gives the same bits."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.pacing import Pace, Paused
from longhaul.progress import Progress
from longhaul.shards import Dataset
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.devices import to_device
from longhaul.training.model import Model
from longhaul.training.schedule import learning_rate
from longhaul.training.settings import TrainSettings
from longhaul.training.timings import Timings

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]


@dataclass
class Standing:
    """How far a training has come. With the model and the optimiser, it is the whole state."""

    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in this epoch
    samples: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    val_step: int = 0
    val_sum: float = 0.0
    done: int = 0  # steps of all epochs, batches of validation included
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_loss: float = math.inf
    best_weights: Weights = field(default_factory=dict)


class Trainer:
    def __init__(
        self,
        name: str,
        model: Model,
        settings: TrainSettings,
        device: torch.device,
        checkpoints: Checkpoints,
        pace: Pace,
    ) -> None:
        self._pace, self._timings = pace, Timings()
        self._kept = -1
        self._name, self._settings, self._device = name, settings, device
        self._checkpoints = checkpoints
        self._model = model.to(device)
        self._optimiser = torch.optim.Adam(model.parameters(), settings.lr, fused=True)
        self._standing = Standing()
        # Summed on the device, so that no step waits for a number to come back.
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._saved_at_s = time.monotonic()

    def fit(self, train: Dataset, val: Dataset | None) -> Standing:
        """Train to the last epoch, from the checkpoint if there is one."""
        settings = self._settings
        loader = Loader(
            train, settings.batch_size, fields=self._model.fields, shuffle=True, seed=settings.seed
        )
        if state := self._checkpoints.load():
            self._restore(state)
        self._pace.begin(self._standing.done, "steps")
        if not state:
            self._model.calibrate(train)
            self._save()
        standing = self._standing
        done = standing.epoch * len(loader) + standing.step
        with Progress(f"train {self._name}", settings.epochs * len(loader), "steps", done) as bar:
            while standing.epoch < settings.epochs:
                self._train_epoch(loader, bar)
                self._finish_epoch(self._validate(val) if val else None)
        self._save()
        return standing

    def _train_epoch(self, loader: Loader, bar: Progress) -> None:
        standing = self._standing
        self._model.train()
        began_s = time.perf_counter()
        for arrays in loader.epoch(standing.epoch, standing.step):
            if self._pace.must_stop(self._timings.needed_s):
                standing.seconds += time.perf_counter() - began_s
                self._pause()
            step_began_s = time.monotonic()
            rate = learning_rate(self._settings, standing.epoch + standing.step / len(loader))
            for group in self._optimiser.param_groups:
                group["lr"] = rate
            loss = self._model.loss(to_device(arrays, self._device))
            self._optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            self._optimiser.step()
            samples = len(arrays[self._model.fields[0]])
            self._loss_sum += loss.detach().double() * samples
            standing.samples += samples
            standing.step += 1
            standing.done += 1
            self._timings.add("step", time.monotonic() - step_began_s)
            bar.advance()
            if time.monotonic() - self._saved_at_s >= self._settings.checkpoint_every_s:
                standing.seconds += time.perf_counter() - began_s
                self._save()
                began_s = time.perf_counter()
        self._collect_loss()
        standing.seconds += time.perf_counter() - began_s

    @torch.no_grad()
    def _validate(self, val: Dataset) -> float:
        self._model.eval()
        standing = self._standing
        loader = Loader(val, self._settings.batch_size, fields=self._model.fields)
        for arrays in loader.epoch(0, standing.val_step):
            if self._pace.must_stop(self._timings.needed_s):
                self._pause()
            began_s = time.monotonic()
            loss = self._model.loss(to_device(arrays, self._device))
            standing.val_sum += self._finite(loss.item()) * len(arrays[self._model.fields[0]])
            standing.val_step += 1
            standing.done += 1
            self._timings.add("check", time.monotonic() - began_s)
            if time.monotonic() - self._saved_at_s >= self._settings.checkpoint_every_s:
                self._save()
        return standing.val_sum / len(val)

    def _pause(self) -> None:
        if self._kept != self._standing.done:
            self._save()
        raise Paused

    def _finish_epoch(self, val_loss: float | None) -> None:
        standing = self._standing
        standing.epoch += 1
        train_loss = standing.loss_sum / standing.samples
        standing.history.append(
            {
                "epoch": standing.epoch,
                "train_loss": train_loss,
                "val_loss": val_loss,
                "samples": standing.samples,
                "seconds": round(standing.seconds, 4),
            }
        )
        # With nothing to validate on, the last weights are the best.
        if val_loss is None or val_loss < standing.best_loss:
            standing.best_epoch, standing.best_weights = standing.epoch, weights_of(self._model)
            standing.best_loss = math.inf if val_loss is None else val_loss
        log.info(
            "epoch %d of %d: train loss %.5f, val loss %s, %.0f samples/s",
            standing.epoch,
            self._settings.epochs,
            train_loss,
            "none" if val_loss is None else f"{val_loss:.5f}",
            standing.samples / standing.seconds,
        )
        standing.step, standing.samples, standing.seconds, standing.loss_sum = 0, 0, 0.0, 0.0
        standing.val_step, standing.val_sum = 0, 0.0
        self._loss_sum.zero_()

    def _collect_loss(self) -> None:
        self._standing.loss_sum = self._finite(self._loss_sum.item())

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise LonghaulError(
                f"experiments.{self._name}: the loss became {loss} in epoch "
                f"{self._standing.epoch + 1}. Lower train.lr, or check the samples' values."
            )
        return loss

    def _save(self) -> None:
        self._collect_loss()
        began_s = time.monotonic()
        on_gpu = self._device.type == "cuda"
        self._checkpoints.save(
            {
                "weights": self._model.state_dict(),
                "optimiser": self._optimiser.state_dict(),
                "standing": vars(self._standing),
                "timings": self._timings.typical(),
                "cpu_random": torch.get_rng_state(),
                "cuda_random": torch.cuda.get_rng_state() if on_gpu else None,
            }
        )
        self._saved_at_s, self._kept = time.monotonic(), self._standing.done
        self._timings.add("save", self._saved_at_s - began_s)
        self._pace.kept(self._kept)

    def _restore(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._standing = standing = Standing(**state["standing"])
        self._loss_sum.fill_(standing.loss_sum)
        self._kept = standing.done
        for kind, seconds in state["timings"].items():
            self._timings.add(kind, seconds)
        torch.set_rng_state(state["cpu_random"])
        if self._device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"])
        log.info("Resuming after %d epochs and %d steps.", standing.epoch, standing.step)


def weights_of(model: Model) -> Weights:
    """A copy on the CPU, in the default layout."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }
