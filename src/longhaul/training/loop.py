"""The training loop: epochs, checkpoints and preemption. What a step does is in `step.py`.

A run that is stopped or killed at any step resumes to the same bits.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.reading import MapStyle
from longhaul.preemption import Paused, Preemption
from longhaul.progress import Progress
from longhaul.shards import Dataset
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.data import epoch_batches, loader_for, staged_datasets
from longhaul.training.history import HistoryWriter
from longhaul.training.model import trained_tensors
from longhaul.training.sampling import sampling_weights
from longhaul.training.seeding import reseed
from longhaul.training.step import TrainStep
from longhaul.training.timings import Timings
from longhaul.training.train_state import TrainState

log = logging.getLogger(__name__)

# Reading the loss waits for the GPU, so it is not done in every step.
CHECK_EVERY_S = 2.0
# The first checkpoint has only the weights. Later ones add the best weights and Adam's moments.
LATER_SAVES_ARE_LARGER_BY = 4
# The name under which a checkpoint stores the `TrainState`.
TRAIN_STATE = "standing"


class Trainer:
    """Every rank runs one. Only rank 0 reads and writes files, and logs."""

    def __init__(
        self,
        step: TrainStep,
        checkpoints: Checkpoints,
        preemption: Preemption,
        history: HistoryWriter | None = None,
    ) -> None:
        self._step, self._checkpoints, self._preemption = step, checkpoints, preemption
        self._name, self._settings, self._ranks = step.name, step.settings, step.ranks
        self._history = history if step.ranks.is_main else None
        self._state, self._timings = TrainState(), Timings()
        # Summed on the device, so that no step waits for a number to come back.
        self._loss_sums = torch.zeros(2, dtype=torch.float64, device=step.device)
        self._saved_step = 0
        self._saved_at_s = self._checked_at_s = self._timed_at_s = time.monotonic()

    def fit(self, train: Dataset, val: Dataset | None) -> TrainState:
        """Trains to the last epoch, from the checkpoint if there is one."""
        settings, is_main = self._settings, self._ranks.is_main
        if not val and settings.needs_validation:
            raise LonghaulError(
                f"experiments.{self._name}.train.{settings.needs_validation} depends on "
                "validation, but the dataset has no samples to validate on. Raise its split.val."
            )
        self._start(train)
        state, val_samples = self._state, len(val) if val else 0
        sizes = (settings.samples_per_epoch(len(train)), val_samples)
        steps = sum(math.ceil(n / settings.batch_size) for n in sizes)
        weights = sampling_weights(train, settings, f"experiments.{self._name}.train")
        splits = self._staged([train, val] if val else [train])
        label, total = f"train {self._name}", settings.epochs * steps
        with Progress(label, total, "steps", state.done) if is_main else nullcontext() as bar:
            while state.epoch < state.last_epoch(settings):
                self._run_epoch(splits, weights, bar.advance if bar else lambda: None)
                self._step.finish_epoch(state, val_samples)
                self._loss_sums.zero_()
                if self._history:
                    self._history.add_epoch(state)
        if is_main:
            self._save()
        if settings.monitor and min(state.scores(settings)) == math.inf:
            raise LonghaulError(
                f"experiments.{self._name}.train.monitor is {settings.monitor}, which was not "
                "finite in any epoch, so none is the best. Correct that metric, or monitor another."
            )
        return state

    def _start(self, train: Dataset) -> None:
        if not self._ranks.is_main:
            self._restore(self._ranks.broadcast(None))
            return
        if checkpoint := self._checkpoints.load() or self._continue_shorter_run():
            self._restore(checkpoint)
        state = self._state
        self._preemption.begin(state.done, "steps")
        if self._ranks.count not in state.rank_counts:
            state.rank_counts.append(self._ranks.count)
        if checkpoint:
            log.info("Resuming after %d epochs and %d steps.", state.epoch, state.step)
        else:
            reseed(self._step.device, self._settings.seed)
            self._step.model.calibrate(train)
            self._timings.add("save", LATER_SAVES_ARE_LARGER_BY * self._save())
        if self._history:
            self._history.start(state)
        if self._ranks.count > 1:
            self._ranks.broadcast(self._checkpoint())

    def _continue_shorter_run(self) -> dict[str, Any] | None:
        """The furthest checkpoint in the store that this run would itself pass through."""
        furthest: dict[str, Any] | None = None
        for name, checkpoint in self._checkpoints.of_related_runs():
            state = TrainState(**checkpoint[TRAIN_STATE])
            is_further = furthest is None or state.done > furthest[TRAIN_STATE]["done"]
            if is_further and state.lies_within(self._settings):
                furthest = checkpoint | {TRAIN_STATE: vars(state) | {"continued_from": name}}
        if furthest:
            log.info("Continuing from %s.", furthest[TRAIN_STATE]["continued_from"])
            self._checkpoints.save(furthest)
        return furthest

    def _staged(self, splits: Sequence[Dataset]) -> Sequence[MapStyle]:
        """The splits as the loader reads them: copied to the node or preloaded, if so asked."""
        settings, fields = self._settings, self._step.model.fields
        is_finished = self._state.epoch >= self._state.last_epoch(settings)
        if is_finished or not (settings.node_copy or settings.preload):
            return splits
        return staged_datasets(self._name, splits, fields, settings, self._preemption, self._ranks)

    def _run_epoch(
        self, splits: Sequence[MapStyle], weights: NDArray[Any] | None, advance: Callable[[], None]
    ) -> None:
        settings, state, model, first = self._settings, self._state, self._step.model, 0
        for split, dataset in enumerate(splits):
            training = split == 0
            share = self._step.micro_batches.share
            loader_with = partial(
                loader_for,
                model,
                dataset,
                settings,
                training=training,
                share=share,
                weights=weights if training else None,
            )
            size = settings.samples_per_epoch(len(dataset)) if training else len(dataset)
            steps = math.ceil(size / settings.batch_size)
            model.train(training)
            start = min(state.step - first, steps)
            batches = epoch_batches(loader_with, self._step.device, state.epoch, start)
            for step in range(start, steps):
                began_s = time.monotonic()
                self._pause_if_preempted()
                if step == 0:
                    state.note_time("training" if training else "validation")
                samples = min(settings.batch_size, size - step * settings.batch_size)
                asked_s = time.monotonic()
                batch = next(batches)
                if training:
                    state.waited_s += time.monotonic() - asked_s
                loss = (self._step.train if training else self._step.evaluate)(
                    batch, samples, state
                )
                self._loss_sums[split] += loss.double() * samples
                if step == steps - 1 or began_s - self._checked_at_s >= CHECK_EVERY_S:
                    self._check()
                self._count_step(samples if training else 0, began_s)
                advance()
            first += steps

    def _count_step(self, samples_trained: int, began_s: float) -> None:
        state, now_s = self._state, time.monotonic()
        state.step += 1
        state.done += 1
        state.elapsed_s, self._timed_at_s = state.elapsed_s + now_s - self._timed_at_s, now_s
        if samples_trained:
            state.samples += samples_trained
            state.seconds += now_s - began_s
        self._timings.add("step" if samples_trained else "validation", now_s - began_s)
        if now_s - self._saved_at_s >= self._settings.checkpoint_every_s and self._ranks.is_main:
            self._save()

    def _pause_if_preempted(self) -> None:
        if self._ranks.any(self._preemption.should_stop(self._timings.needed_s)):
            self._check()
            self._ranks.any()
            if self._ranks.is_main and self._saved_step != self._state.done:
                self._save()
            # A launcher may end all ranks once one exits, so none exits before the save is over.
            self._ranks.any()
            raise Paused

    def _check(self) -> None:
        self._state.loss_sums, self._checked_at_s = self._loss_sums.tolist(), time.monotonic()
        if not math.isfinite(total := sum(self._state.loss_sums)):
            raise self._diverged(f"the loss became {total}")
        self._step.check_buffers()

    def _diverged(self, what: str) -> LonghaulError:
        wider = " set train.precision to bf16," * (self._settings.precision == "fp16")
        return LonghaulError(
            f"experiments.{self._name}: {what} in epoch {self._state.epoch + 1}. Lower "
            f"train.lr,{wider} or check the samples' values."
        )

    def _save(self) -> float:
        """Writes a checkpoint, and returns the seconds that it took."""
        began_s = time.monotonic()
        self._check()
        # A finite loss can have a gradient that is not, and only the next loss would show it.
        if not all(each.isfinite().all() for each in trained_tensors(self._step.model).values()):
            raise self._diverged("the weights ceased to be finite")
        self._checkpoints.save(self._checkpoint())
        self._saved_at_s, self._saved_step = time.monotonic(), self._state.done
        self._timings.add("save", self._saved_at_s - began_s)
        self._preemption.saved(self._saved_step)
        return self._saved_at_s - began_s

    def _checkpoint(self) -> dict[str, Any]:
        own = {TRAIN_STATE: vars(self._state), "timings": self._timings.typical()}
        return self._step.state_dict() | own

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        self._step.load_state_dict(checkpoint)
        self._state = TrainState(**checkpoint[TRAIN_STATE])
        self._loss_sums.copy_(torch.tensor(self._state.loss_sums, dtype=torch.float64))
        self._saved_step = self._state.done
        for kind, seconds in checkpoint["timings"].items():
            self._timings.add(kind, seconds)
