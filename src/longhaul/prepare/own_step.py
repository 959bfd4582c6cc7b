"""A preparation step that is a function of the user's."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, NonNegativeInt

from longhaul.formats.members import Files
from longhaul.own import running
from longhaul.own.seeding import seed_of, seeded, with_draws
from longhaul.own.settings import Fields, OwnCode, Reference, split
from longhaul.own.values import as_numbers, in_words, require_alike
from longhaul.prepare.samples import ADDED, FRAMES, IDENTITY, POSITIONS, VALID, Batch, Shapes
from longhaul.prepare.step import Context, FieldStep, Transform, UnfitError, require

RNG = "rng"

Values = list[NDArray[Any]]


class OwnStep(OwnCode, FieldStep):
    """It is called with one sample's values of `field`, and returns those of `into`."""

    KEY: ClassVar[str] = "step"

    step: Reference
    field: Fields = (FRAMES,)  # type: ignore[assignment]
    into: Fields | None = None
    seed: NonNegativeInt = 0
    fresh: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None

    @property
    def varies_by_epoch(self) -> bool:
        return bool(self.fresh)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.field

    @property
    def writes(self) -> tuple[str, ...]:
        return self.into or self.field

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        """Only running it would tell."""
        require(shapes, *self.reads)
        if taken := set(self.writes).intersection(ADDED):
            raise UnfitError(f"it would change {min(taken)}, which longhaul keeps. Set `into`")
        return shapes | dict.fromkeys(self.writes)

    def bind(self, context: Context) -> Transform:
        return lambda batch: running.once(self, partial(_Function, self)).on_batch(context, batch)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._alone({self.field[0]: values})[self.field[0]]

    def apply_to_frames(
        self, frames: NDArray[Any], valid: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        batch = self._alone({FRAMES: frames, VALID: valid})
        return batch[FRAMES], batch[VALID]

    def _alone(self, batch: Batch) -> Batch:
        if len({*self.reads, *self.writes}) > 1:
            raise UnfitError("it needs other fields too. Prepare the samples, and use network()")
        identities = np.arange(len(batch[self.field[0]]), dtype=np.uint64)
        return self.bind(Context(Files("", {}), {}))(batch | {IDENTITY: identities})


class _Function:
    def __init__(self, step: OwnStep) -> None:
        self._step, self._is_tried = step, False
        make = partial(running.function, step, step.reads, RNG)
        self._function: Callable[..., Any] = seeded(make, self._seed("start"))
        self._takes_rng = running.takes(self._function, RNG) and RNG not in step.params

    def on_batch(self, context: Context, batch: Batch) -> Batch:
        made = self._on_samples(context, batch)
        if VALID not in batch or FRAMES not in self._step.writes:
            return made
        valid, frames = np.ones(made[FRAMES].shape, bool), batch[FRAMES]
        if not batch[VALID].all():
            # Only running it again, with other values in the missing pixels, shows where they go.
            filled = np.where(batch[VALID], frames, frames.max(axis=(-2, -1), keepdims=True))
            reached = self._on_samples(context, batch | {FRAMES: filled})[FRAMES] != made[FRAMES]
            for row, (missing, before) in enumerate(zip(reached, batch[VALID], strict=True)):
                # One that divides by a frame's sum lets them reach everywhere, and one that clears
                # them nowhere.
                signal = np.abs(made[FRAMES][row])
                if 0 < missing.mean() <= 0.5 and 2 * signal[missing].sum() <= signal.sum():
                    valid[row] = ~missing
                else:
                    valid[row] = before if before.shape == missing.shape else before.any()
        return made | {VALID: valid}

    def _on_samples(self, context: Context, batch: Batch) -> Batch:
        step, rows = self._step, []
        for row, identity in enumerate(batch[IDENTITY].tolist()):
            # Synthetic samples share an identity, and differ in their positions.
            place = batch[POSITIONS][row].tolist() if POSITIONS in batch and not identity else None
            seed = self._seed(identity, place, context.epoch if step.fresh else 0)
            given = [batch[name][row] for name in step.reads]
            work = partial(self._on_sample, given, seed, identity)
            if not self._is_tried:
                self._try(work, seed, context)
            rows.append(work() if context.is_loading else seeded(work, seed))
            for name, values, first in zip(step.writes, rows[-1], rows[0], strict=True):
                require_alike(values, first, self._where(name, identity))
        columns = map(np.stack, zip(*rows, strict=True))
        return batch | dict(zip(step.writes, columns, strict=True))

    def _try(self, work: Callable[[], Values], seed: int, context: Context) -> None:
        """On the first sample, before a training has begun to draw numbers of its own."""
        first = seeded(work, seed)
        second, has_drawn = seeded(partial(with_draws, work), seed)
        cure = f"Give it a parameter {RNG}, and draw from that"
        if not all(map(np.array_equal, first, second)):
            raise UnfitError(
                f"it gave two different results for one sample. {cure}; keep nothing between calls"
            )
        if has_drawn and context.is_loading:
            raise UnfitError(
                f"it draws from a global generator, which the training uses meanwhile. {cure}"
            )
        self._is_tried = True

    def _on_sample(self, given: Values, seed: int, identity: int) -> Values:
        step = self._step

        def what() -> str:
            fields = (f"{n} of {in_words(v)}" for n, v in zip(step.reads, given, strict=True))
            return f"It was given {' and '.join(fields)}{_of_sample(identity)}."

        offered = {RNG: np.random.default_rng(seed)} if self._takes_rng else {}
        with running.faults_of(step.step, what):
            # Copies, since it may change them in place.
            result = self._function(*(values.copy() for values in given), **offered)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(step.writes):
            raise UnfitError(
                f"it returned {len(results)} value{'s' * (len(results) != 1)}, for "
                f"{', '.join(step.writes)}. Return a tuple with one for each, or list the fields "
                "that it makes under `into`"
            )
        pairs = zip(step.writes, results, strict=True)
        return [as_numbers(value, self._where(name, identity)) for name, value in pairs]

    def _seed(self, *place: object) -> int:
        step = self._step
        return seed_of(split(step.step)[1], step.writes, step.seed, *place)

    def _where(self, field: str, identity: int) -> str:
        return f"{self._step.step}: what it returned for {field}{_of_sample(identity)}"


def _of_sample(identity: int) -> str:
    """A member's identity is a hash, and its name is added further out."""
    return f" in sample {identity}" if identity < 2**32 else ""
