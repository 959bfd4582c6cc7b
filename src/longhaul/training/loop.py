"""The training loop. Stopped at any step and resumed, it gives the same bits."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.loader.reading import MapStyle
from longhaul.pacing import Pace, Paused
from longhaul.progress import Progress
from longhaul.shards import Dataset
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.feeding import batches_of, brought_close
from longhaul.training.learner import Learner, reseed
from longhaul.training.model import Model, learnt
from longhaul.training.ranks import Ranks
from longhaul.training.schedule import learning_rate, plateau_factor
from longhaul.training.settings import TrainSettings
from longhaul.training.standing import Standing
from longhaul.training.timings import Timings

log = logging.getLogger(__name__)

# Looking at the loss waits for the GPU.
LOOK_EVERY_S = 2.0
# The first save has only the weights. Later ones add the best weights and Adam's two moments.
LATER_SAVES_ARE_LARGER_BY = 4


class Trainer:
    """Every rank runs one. Only rank 0 uses the checkpoints, and reports."""

    def __init__(
        self,
        name: str,
        model: Model,
        settings: TrainSettings,
        device: torch.device,
        checkpoints: Checkpoints,
        pace: Pace,
        ranks: Ranks,
    ) -> None:
        self._name, self._model, self._settings, self._device = name, model, settings, device
        self._checkpoints, self._pace, self._ranks = checkpoints, pace, ranks
        self._learner = Learner(model, settings, device, ranks)
        self._standing, self._timings = Standing(), Timings()
        # Summed on the device, so that no step waits for a number to come back.
        self._loss_sums = torch.zeros(2, dtype=torch.float64, device=device)
        self._kept = 0
        self._saved_at_s = self._looked_at_s = time.monotonic()

    def fit(self, train: Dataset, val: Dataset | None) -> Standing:
        """Train to the last epoch, from the checkpoint if there is one."""
        settings, leads = self._settings, self._ranks.leads
        self._check_settings(train, val)
        self._start(train)
        standing, val_samples = self._standing, len(val) if val else 0
        steps = sum(math.ceil(n / settings.batch_size) for n in (len(train), val_samples))
        parts = self._parts([train, val] if val else [train])
        label, total = f"train {self._name}", settings.epochs * steps
        with Progress(label, total, "steps", standing.done) if leads else nullcontext() as bar:
            while standing.epoch < standing.last_epoch(settings):
                self._run_epoch(parts, bar.advance if bar else lambda: None)
                row = standing.finish_epoch(self._model, val_samples)
                self._loss_sums.zero_()
                if leads:
                    self._report(row)
        if leads:
            self._save()
        return standing

    def _check_settings(self, train: Dataset, val: Dataset | None) -> None:
        settings, where = self._settings, f"experiments.{self._name}.train"
        if not val and (settings.patience or settings.schedule == "plateau"):
            key = "patience" if settings.patience else "schedule: plateau"
            raise LonghaulError(
                f"{where}.{key} follows the validation loss, but the dataset has no samples to "
                "validate on. Raise its split.val."
            )
        batch, ranks = min(settings.batch_size, len(train)), self._ranks.count
        count = self._learner.micro_batches(batch)
        if count < ranks:
            cure = f"Set micro_batch_size to {batch // ranks}" if batch >= ranks else "Enlarge it"
            raise LonghaulError(
                f"{where}: a batch of {batch} makes {count} micro-batch{'es' * (count > 1)}, which "
                f"{ranks} ranks cannot share. {cure}, or ask for fewer ranks."
            )
        if count % ranks and self._ranks.leads:
            log.warning(
                "%s: %d ranks share %d micro-batches, so some wait for others.", where, ranks, count
            )

    def _start(self, train: Dataset) -> None:
        if not self._ranks.leads:
            self._restore(self._ranks.from_lead(None))
            return
        if state := self._checkpoints.load() or self._inherited():
            self._restore(state)
        standing = self._standing
        self._pace.begin(standing.done, "steps")
        if self._ranks.count not in standing.rank_counts:
            standing.rank_counts.append(self._ranks.count)
        if state:
            log.info("Resuming after %d epochs and %d steps.", standing.epoch, standing.step)
        else:
            reseed(self._device, self._settings.seed)
            self._model.calibrate(train)
            self._timings.add("save", LATER_SAVES_ARE_LARGER_BY * self._save())
        self._ranks.from_lead(self._state())

    def _inherited(self) -> dict[str, Any] | None:
        """The furthest point of this training that another has reached."""
        furthest: dict[str, Any] | None = None
        for name, state in self._checkpoints.of_relatives():
            standing = Standing(**state["standing"])
            is_further = furthest is None or standing.done > furthest["standing"]["done"]
            if is_further and standing.lies_within(self._settings):
                furthest = state | {"standing": vars(standing) | {"continued_from": name}}
        if furthest:
            log.info("Continuing from %s.", furthest["standing"]["continued_from"])
            self._checkpoints.save(furthest)
        return furthest

    def _parts(self, datasets: Sequence[Dataset]) -> Sequence[MapStyle]:
        """What the loader reads, to train and to validate."""
        settings, fields = self._settings, self._model.fields
        is_finished = self._standing.epoch >= self._standing.last_epoch(settings)
        if is_finished or not (settings.node_copy or settings.preload):
            return datasets
        return brought_close(self._name, datasets, fields, settings, self._pace, self._ranks)

    def _run_epoch(self, parts: Sequence[MapStyle], advance: Callable[[], None]) -> None:
        settings, standing, first = self._settings, self._standing, 0
        factor = plateau_factor(settings, standing.val_losses)
        for part, dataset in enumerate(parts):
            learns = part == 0
            loader_with = partial(
                Loader,
                dataset,
                settings.batch_size,
                fields=self._model.fields,
                shuffle=learns,
                shuffle_block=settings.shuffle_block if learns else None,
                seed=settings.seed,
                transforms=self._model.transforms(learns),
                share=self._learner.share,
            )
            steps = math.ceil(len(dataset) / settings.batch_size)
            self._model.train(learns)
            start = min(standing.step - first, steps)
            batches = batches_of(loader_with, self._device, standing.epoch, start)
            for step in range(start, steps):
                began_s = time.monotonic()
                self._pause_if_asked()
                if step == 0:
                    standing.note_time("training" if learns else "validation")
                samples = min(settings.batch_size, len(dataset) - step * settings.batch_size)
                asked_s = time.monotonic()
                batch = next(batches)
                if learns:
                    standing.waited_s += time.monotonic() - asked_s
                    rate = factor * learning_rate(settings, standing.epoch + step / steps)
                    loss = self._learner.learn(batch, samples, standing.done, rate)
                else:
                    loss = self._learner.evaluate(batch, samples, standing.done)
                self._loss_sums[part] += loss.double() * samples
                if step == steps - 1 or began_s - self._looked_at_s >= LOOK_EVERY_S:
                    self._look_at_loss()
                self._count_step(samples if learns else 0, time.monotonic() - began_s)
                advance()
            first += steps

    def _count_step(self, samples_learnt: int, seconds: float) -> None:
        standing = self._standing
        standing.step += 1
        standing.done += 1
        if samples_learnt:
            standing.samples += samples_learnt
            standing.seconds += seconds
        self._timings.add("step" if samples_learnt else "validation", seconds)
        is_due = time.monotonic() - self._saved_at_s >= self._settings.checkpoint_every_s
        if is_due and self._ranks.leads:
            self._save()

    def _pause_if_asked(self) -> None:
        if self._ranks.any(self._pace.must_stop(self._timings.needed_s)):
            if self._ranks.leads and self._kept != self._standing.done:
                self._save()
            # A launcher may end all ranks once one has gone, so none goes before the save is over.
            self._ranks.any()
            raise Paused

    def _report(self, row: dict[str, Any]) -> None:
        settings, standing = self._settings, self._standing
        log.info(
            "epoch %d of %d: train loss %.5f, val loss %s, %.0f samples/s",
            row["epoch"],
            settings.epochs,
            row["train_loss"],
            "none" if row["val_loss"] is None else f"{row['val_loss']:.5f}",
            row["samples"] / max(row["seconds"], 1e-4),
        )
        factor = plateau_factor(settings, standing.val_losses)
        if standing.epoch == standing.last_epoch(settings) < settings.epochs:
            log.info("Stopping early: no epoch has bettered epoch %d.", standing.best_epoch)
        elif factor != plateau_factor(settings, standing.val_losses[:-1]):
            log.info("The learning rate falls to %.3g.", factor * settings.lr)

    def _look_at_loss(self) -> None:
        self._standing.loss_sums, self._looked_at_s = self._loss_sums.tolist(), time.monotonic()
        if not math.isfinite(total := sum(self._standing.loss_sums)):
            raise self._diverged(f"the loss became {total}")

    def _diverged(self, what: str) -> LonghaulError:
        wider = " set train.precision to bf16," * (self._settings.precision == "fp16")
        return LonghaulError(
            f"experiments.{self._name}: {what} in epoch {self._standing.epoch + 1}. Lower "
            f"train.lr,{wider} or check the samples' values."
        )

    def _save(self) -> float:
        """Gives the seconds that it took."""
        began_s = time.monotonic()
        self._look_at_loss()
        # A finite loss can have a gradient that is not, and only the next loss would show it.
        if not all(values.isfinite().all() for values in learnt(self._model).values()):
            raise self._diverged("the weights ceased to be finite")
        self._checkpoints.save(self._state())
        self._saved_at_s, self._kept = time.monotonic(), self._standing.done
        self._timings.add("save", self._saved_at_s - began_s)
        self._pace.kept(self._kept)
        return self._saved_at_s - began_s

    def _state(self) -> dict[str, Any]:
        own = {"standing": vars(self._standing), "timings": self._timings.typical()}
        return self._learner.state() | own

    def _restore(self, state: dict[str, Any]) -> None:
        self._learner.restore(state)
        self._standing = Standing(**state["standing"])
        self._loss_sums.copy_(torch.tensor(self._standing.loss_sums, dtype=torch.float64))
        self._kept = self._standing.done
        for kind, seconds in state["timings"].items():
            self._timings.add(kind, seconds)
