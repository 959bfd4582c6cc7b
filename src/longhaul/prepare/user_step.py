"""A preparation step that calls a user's function."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, NonNegativeInt

from longhaul.formats.members import Files
from longhaul.prepare.ragged import RaggedAxes, batched, require_same_form, varying_axes
from longhaul.prepare.samples import ADDED, FRAMES, IDENTITY, POSITIONS, VALID, Batch, Shapes
from longhaul.prepare.step import Context, FieldStep, Transform, UnfitError, require
from longhaul.usercode import running
from longhaul.usercode.seeding import seed_of, seeded, with_rng_check
from longhaul.usercode.settings import Fields, Reference, UserCode, split
from longhaul.usercode.values import as_numbers, describe_array

RNG = "rng"

Values = list[NDArray[Any]]


class UserStep(UserCode, FieldStep):
    """Calls the function with one sample's values of `field`. It returns the values of `into`."""

    KEY: ClassVar[str] = "step"
    TAKES_RAGGED: ClassVar[bool] = True

    step: Reference
    field: Fields = (FRAMES,)  # type: ignore[assignment]
    into: Fields | None = None
    ragged: RaggedAxes = None
    seed: NonNegativeInt = 0
    fresh: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None

    @property
    def varies_by_epoch(self) -> bool:
        return bool(self.fresh)

    @property
    def is_augmentation(self) -> bool:
        return bool(self.fresh)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.field

    @property
    def writes(self) -> tuple[str, ...]:
        return self.into or self.field

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        """Marks the written fields' shapes as unknown, since only running the function would
        tell."""
        require(shapes, *self.reads)
        if taken := set(self.writes).intersection(ADDED):
            raise UnfitError(f"it would change {min(taken)}, which is a reserved field. Set `into`")
        if unknown := (self.ragged or {}).keys() - self.writes:
            raise UnfitError(f"`ragged` has {min(unknown)}, which it does not write. Set `into`")
        return shapes | dict.fromkeys(self.writes)

    def bind(self, context: Context) -> Transform:
        return lambda batch: running.once(self, partial(_Function, self)).on_batch(context, batch)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._apply_alone({self.field[0]: values})[self.field[0]]

    def apply_to_frames(
        self, frames: NDArray[Any], valid: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        batch = self._apply_alone({FRAMES: frames, VALID: valid})
        return batch[FRAMES], batch[VALID]

    def _apply_alone(self, batch: Batch) -> Batch:
        if len({*self.reads, *self.writes}) > 1:
            raise UnfitError("it needs other fields too. Prepare the samples, and use network()")
        identities = np.arange(len(batch[self.field[0]]), dtype=np.uint64)
        return self.bind(Context(Files("", {}), {}))(batch | {IDENTITY: identities})


class _Function:
    def __init__(self, step: UserStep) -> None:
        self._step, self._is_checked = step, False
        make = partial(running.function, step, step.reads, RNG)
        self._function: Callable[..., Any] = seeded(make, self._seed("start"))
        self._takes_rng = running.takes(self._function, RNG) and RNG not in step.params

    def on_batch(self, context: Context, batch: Batch) -> Batch:
        made = self._on_samples(context, batch)
        if VALID not in batch or FRAMES not in self._step.writes:
            return made
        valid, frames = np.ones(made[FRAMES].shape, bool), batch[FRAMES]
        if not batch[VALID].all():
            # Rerun with different values in the missing pixels, to see which outputs they affect.
            filled = np.where(batch[VALID], frames, frames.max(axis=(-2, -1), keepdims=True))
            affected = self._on_samples(context, batch | {FRAMES: filled})[FRAMES] != made[FRAMES]
            for row, (missing, before) in enumerate(zip(affected, batch[VALID], strict=True)):
                # Keep the old mask if they affect every pixel, as when normalising by the frame's
                # sum, or none, as when the function clears them.
                signal = np.abs(made[FRAMES][row])
                if 0 < missing.mean() <= 0.5 and 2 * signal[missing].sum() <= signal.sum():
                    valid[row] = ~missing
                else:
                    valid[row] = before if before.shape == missing.shape else before.any()
        return made | {VALID: valid}

    def _on_samples(self, context: Context, batch: Batch) -> Batch:
        step, rows = self._step, []
        # A ragged field that it changes stays ragged, unless `ragged` says otherwise.
        axes = {n: varying_axes(getattr(batch.get(n), "field_shape", ())) for n in step.writes}
        axes |= step.ragged or {}
        for row, identity in enumerate(batch[IDENTITY].tolist()):
            # Synthetic samples share an identity, and differ in their positions.
            place = batch[POSITIONS][row].tolist() if POSITIONS in batch and not identity else None
            seed = self._seed(identity, place, context.epoch if step.fresh else 0)
            given = [batch[name][row] for name in step.reads]
            work = partial(self._on_sample, given, seed, identity, axes)
            if not self._is_checked:
                self._check_deterministic(work, seed, context)
            rows.append(work() if context.is_loading else seeded(work, seed))
            for name, values, first in zip(step.writes, rows[-1], rows[0], strict=True):
                require_same_form(name, values, first, axes[name], self._where(name, identity))
        columns = zip(step.writes, zip(*rows, strict=True), strict=True)
        return batch | {name: batched(column, axes[name]) for name, column in columns}

    def _check_deterministic(self, work: Callable[[], Values], seed: int, context: Context) -> None:
        """Checks on the first sample that the function is deterministic, before training starts to
        use the global generators."""
        first = seeded(work, seed)
        second, has_drawn = seeded(partial(with_rng_check, work), seed)
        hint = f"Give it a parameter {RNG}, and draw from that"
        if not all(map(np.array_equal, first, second)):
            raise UnfitError(
                f"it gave two different results for one sample. {hint}; keep nothing between calls"
            )
        if has_drawn and context.is_loading:
            raise UnfitError(
                f"it draws from a global generator, which training uses at the same time. {hint}"
            )
        self._is_checked = True

    def _on_sample(
        self, given: Values, seed: int, identity: int, axes: Mapping[str, Sequence[int]]
    ) -> Values:
        step = self._step

        def context() -> str:
            fields = (f"{n} of {describe_array(v)}" for n, v in zip(step.reads, given, strict=True))
            return f"It was given {' and '.join(fields)}{_of_sample(identity)}."

        offered = {RNG: np.random.default_rng(seed)} if self._takes_rng else {}
        with running.user_errors(step.step, context):
            # Pass copies, since the function may modify them in place.
            result = self._function(*map(deepcopy, given), **offered)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(step.writes):
            raise UnfitError(
                f"it returned {len(results)} value{'s' * (len(results) != 1)}, for "
                f"{', '.join(step.writes)}. Return a tuple with one for each, or list the fields "
                "that it makes under `into`"
            )
        pairs = zip(step.writes, results, strict=True)
        return [
            as_numbers(value, self._where(name, identity), may_be_empty=bool(axes[name]))
            for name, value in pairs
        ]

    def _seed(self, *place: object) -> int:
        step = self._step
        return seed_of(split(step.step)[1], step.writes, step.seed, *place)

    def _where(self, field: str, identity: int) -> str:
        return f"{self._step.step}: what it returned for {field}{_of_sample(identity)}"


def _of_sample(identity: int) -> str:
    """Names a sample by its index. A member's identity is a hash, so the caller adds its name."""
    return f" in sample {identity}" if identity < 2**32 else ""
