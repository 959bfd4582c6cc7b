"""Cutting a dataset's preparation into parts, each keyed by what decides it alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longhaul.formats.members import ArrayRef
from longhaul.prepare.samples import SYNTHETIC, ArrayField, Batch, FieldSource, Samples
from longhaul.prepare.step import AddingStep, Context, Maker, Step, blaming, chain
from longhaul.schema import checksum, decisive

# Of raw samples, for each worker: a small batch bounds the memory, and stays in the cache.
BATCH_BYTES = 2**23


@dataclass(frozen=True)
class Part:
    key: str
    start: int
    stop: int
    batch_size: int
    make: Maker

    def batches(self) -> Iterator[Batch]:
        for start in range(self.start, self.stop, self.batch_size):
            yield self.make(start, min(start + self.batch_size, self.stop))


def samples_per_batch(sample_bytes: int) -> int:
    return max(BATCH_BYTES // sample_bytes, 1)


def cut_into_parts(recipe: Any, make: Maker, count: int, each: int, batch_size: int) -> list[Part]:
    """`recipe` is a JSON value of all that decides a part but its range."""
    ranges = [(start, min(start + each, count)) for start in range(0, count, each)]
    return [Part(checksum([recipe, *span]), *span, batch_size, make) for span in ranges]


@dataclass(frozen=True)
class Preparation:
    fields: Mapping[str, FieldSource]
    steps: Sequence[Step]
    context: Context
    task_digests: Mapping[str, str]  # of the earlier tasks' outputs, by role
    version: int

    def parts(self, samples_each: int) -> list[Part]:
        """The measured samples' parts, then those of each step that adds samples."""
        samples = Samples(self.fields, self.context.files)
        batch_size = samples_per_batch(samples.bytes_each)
        measured = self._finishing(samples.read, 0, synthetic=False)
        parts = cut_into_parts(
            self._recipe(None), measured, samples.count, samples_each, batch_size
        )
        for index, step in enumerate(self.steps):
            if isinstance(step, AddingStep):
                recipe, added = self._recipe(index), self._adding(samples, index, step)
                parts += cut_into_parts(recipe, added, step.count, samples_each, batch_size)
        return parts

    def _adding(self, samples: Samples, index: int, step: AddingStep) -> Maker:
        example = chain(self.steps[:index], self.context)(samples.read(0, 1))
        with blaming(self.context.files.dataset, step):
            make = step.bind_maker(self.context, example)
        return self._finishing(make, index + 1, synthetic=True)

    def _finishing(self, read: Maker, first_step: int, *, synthetic: bool) -> Maker:
        transform = chain(self.steps[first_step:], self.context)
        return lambda start, stop: (
            transform(read(start, stop)) | {SYNTHETIC: np.full(stop - start, synthetic)}
        )

    def _recipe(self, added_by: int | None) -> dict[str, Any]:
        """All that decides a part but its range.

        Inputs count by their bytes: one that was made again may have rounded differently.
        """
        steps = [
            step
            for index, step in enumerate(self.steps)
            if index == added_by or not isinstance(step, AddingStep)
        ]
        fields = [field for _, field in sorted(self.fields.items())]
        refs: list[ArrayRef] = [field for field in fields if isinstance(field, ArrayField)]
        refs += [ref for step in steps for ref in step.arrays()]
        return {
            "version": self.version,
            "fields": decisive(dict(self.fields)),
            # Without the count, so that raising it makes only the new parts.
            "steps": [decisive(step) | {"count": None} for step in steps],
            "arrays": [self.context.files.find(ref).sha256 for ref in refs],
            "tasks": [self.task_digests[role] for step in steps for role in step.tasks()],
        }
