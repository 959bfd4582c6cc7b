"""Cutting a dataset's preparation into parts, each keyed by what decides it alone."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.members import Member
from longhaul.formats.products import product_refs
from longhaul.prepare.members import MemberSamples, Row
from longhaul.prepare.samples import (
    IDENTITY,
    SYNTHETIC,
    VOLUMES,
    Batch,
    FieldSource,
    MembersField,
    Samples,
    members_read,
)
from longhaul.prepare.stacks import images_among
from longhaul.prepare.step import (
    AddingStep,
    Context,
    Maker,
    Step,
    Transform,
    blaming,
    chain,
    copies_made,
    describe,
)
from longhaul.schema import checksum, decisive
from longhaul.shards import Dataset, Field

# Of raw samples, for each worker: a small batch bounds the memory, and stays in the cache.
BATCH_BYTES = 2**23


@dataclass(frozen=True)
class Part:
    key: str
    start: int
    stop: int
    batch_size: int
    make: Maker
    # Where a part can grow: the key that it would have with only its first n samples.
    key_of_first: Callable[[int], str] | None = None
    # Needed where one is not dense, and so a batch does not show them.
    fields: Mapping[str, Field] | None = None
    # Where it is made from a shard: that shard's sha256; and the key of the part that starts
    # where this one does, made from a shard of another sha256 and number of samples.
    source: str | None = None
    key_in: Callable[[str, int], str | None] | None = None
    # All the files that it is made from, where that is known. No other need be checked for it.
    reads: frozenset[Path] | None = None

    def batches(self) -> Iterator[Batch]:
        for start in range(self.start, self.stop, self.batch_size):
            yield self.make(start, min(start + self.batch_size, self.stop))


def samples_per_batch(sample_bytes: int) -> int:
    return max(BATCH_BYTES // sample_bytes, 1)


def cut_into_parts(
    recipe: Any, make: Maker, count: int, each: int, batch_size: int, copies: int = 1
) -> list[Part]:
    """`recipe` is a JSON value of all that decides a part but its range.

    `make` gives `copies` samples for each of the `count`, and those stay in one part.
    """
    each, count = max(each // copies, 1) * copies, count * copies
    ranges = [(start, min(start + each, count)) for start in range(0, count, each)]

    def make_copies(start: int, stop: int) -> Batch:
        return make(start // copies, stop // copies)

    # Once, since it may list every file of a stack.
    digest = checksum(recipe)
    return [
        Part(checksum([digest, *span]), *span, batch_size * copies, make_copies) for span in ranges
    ]


def stable_starts(identities: NDArray[np.uint64], most: int) -> list[int]:
    """Where parts of up to `most` samples start, so that a new sample moves only those near it.

    A run that is too long is cut before its lowest identity. So whether a sample starts a part
    depends only on the `most` samples on either side. Parts are half full on average.
    """
    starts, runs = [], [(0, len(identities))]
    while runs:
        start, stop = runs.pop()
        if stop - start <= most:
            starts.append(start)
        else:
            cut = start + 1 + int(identities[start + 1 : stop].argmin())
            runs += [(cut, stop), (start, cut)]
    return starts


@dataclass(frozen=True)
class Preparation:
    fields: Mapping[str, FieldSource]
    steps: Sequence[Step]
    context: Context
    task_digests: Mapping[str, str]  # of the earlier tasks' outputs, by role
    version: int

    def parts(self, samples: Samples, samples_each: int) -> list[Part]:
        """The measured samples' parts, then those of each step that adds samples."""
        # An upsampled volume is many times its raw size.
        batch_size = 1 if VOLUMES & set(self.fields) else samples_per_batch(samples.bytes_each)

        def read(start: int, stop: int) -> Batch:
            return samples.read(start, stop) | {IDENTITY: np.arange(start, stop, dtype=np.uint64)}

        measured, copies = self._finishing(read, 0, synthetic=False), copies_made(self.steps)
        # It is found from files that a part need not check, so the part's key names it.
        detector = {"detector": decisive(samples.detector)} if samples.detector else {}
        parts = cut_into_parts(
            self._recipe(None) | detector, measured, samples.count, samples_each, batch_size, copies
        )
        parts = self._with_reads(parts, samples.count, copies)
        for index, step in enumerate(self.steps):
            if isinstance(step, AddingStep):
                recipe, added = self._recipe(index), self._adding(read, index, step)
                parts += cut_into_parts(recipe, added, step.count, samples_each, batch_size)
        return parts

    def made_up_parts(self, samples_each: int) -> list[Part]:
        """Where there are no fields, and the first step makes all the samples."""
        step = self.steps[0]
        assert isinstance(step, AddingStep)
        with blaming(self.context.files, step):
            make = step.bind_maker(self.context, None)
        batch_size = samples_per_batch(sum(values.nbytes for values in make(0, 1).values()))
        finished = self._finishing(make, 1, synthetic=True)
        return cut_into_parts(self._recipe(0), finished, step.count, samples_each, batch_size)

    def member_parts(
        self, samples: MemberSamples, samples_each: int, left_out: Container[int]
    ) -> list[Part]:
        """A part is keyed by its own members, so more members leave it as it is.

        The rows whose numbers are `left_out` move no boundary.
        """
        copies, recipe = copies_made(self.steps), checksum(self._recipe(None))
        each, count = max(samples_each // copies, 1), len(samples.rows)
        starts = (
            stable_starts(samples.identities(), each)
            if samples.is_in_folder
            else range(0, count, each)
        )
        groups = [
            [samples.rows[n] for n in range(start, stop) if n not in left_out]
            for start, stop in pairwise([*starts, count])
        ]
        groups = [rows for rows in groups if rows]
        finish = _MemberFinisher(samples, self.steps, self.context, groups[0][0])
        fields = finish.fields if samples.ragged else None
        shared = self._members(self.steps)

        def part(rows: list[Row]) -> Part:
            def key(count: int) -> str:
                return checksum([recipe, [row.content for row in rows[: count // copies]]])

            def make(start: int, stop: int) -> Batch:
                return finish(rows[start // copies])

            count = len(rows) * copies
            reads = _paths([*shared, *(member for row in rows for member in row.members)])
            return Part(key(count), 0, count, copies, make, key, fields, reads=reads)

        return [part(rows) for rows in groups]

    def _with_reads(self, parts: list[Part], count: int, copies: int) -> list[Part]:
        """A stack that has a file for each of the `count` samples is read a few at a time."""
        fields = (field for field in self.fields.values() if isinstance(field, MembersField))
        stacks = [list(images_among(self.context.files, field).values()) for field in fields]
        stacks = [stack for stack in stacks if len(stack) == count]
        # The first of a stack gives the shape of all.
        apart = Counter(member for stack in stacks for member in stack[1:])
        shared = list(Counter(self._members(self.steps)) - apart)

        def reads(part: Part) -> frozenset[Path] | None:
            own = slice(part.start // copies, part.stop // copies)
            return _paths([*shared, *(member for stack in stacks for member in stack[own])])

        return [replace(part, reads=reads(part)) for part in parts] if stacks else parts

    def _members(self, steps: Sequence[Step]) -> list[Member]:
        """Those that are read as arrays, and not as one sample's own."""
        files = self.context.files
        refs = [ref for step in steps for ref in step.arrays()]
        whole = [files.find(each) for ref in refs for each in product_refs(ref, files)]
        return members_read(self.fields, files) + whole

    def _adding(self, read: Maker, index: int, step: AddingStep) -> Maker:
        example = chain(self.steps[:index], self.context)(read(0, 1))
        with blaming(self.context.files, step):
            make = step.bind_maker(self.context, example)
        return self._finishing(make, index + 1, synthetic=True)

    def _finishing(self, read: Maker, first_step: int, *, synthetic: bool) -> Maker:
        transform = chain(self.steps[first_step:], self.context)
        return lambda start, stop: _marked(
            transformed(transform, read(start, stop), start), synthetic=synthetic
        )

    def _recipe(self, added_by: int | None) -> dict[str, Any]:
        """All that decides a part but its range, or its members.

        Inputs count by their bytes: one that was made again may have rounded differently.
        """
        steps = [
            step
            for index, step in enumerate(self.steps)
            if index == added_by or not isinstance(step, AddingStep)
        ]
        return {
            "version": self.version,
            "fields": decisive(dict(self.fields)),
            # Without the count, so that raising it makes only the new parts.
            "steps": [decisive(step) | {"count": None} for step in steps],
            "arrays": [member.digest for member in self._members(steps)],
            "tasks": [self.task_digests[role] for step in steps for role in step.tasks()],
        }


def _paths(members: Sequence[Member]) -> frozenset[Path] | None:
    """None if one of them links to further files."""
    has_links = any(member.digest != member.sha256 for member in members)
    return None if has_links else frozenset(member.path for member in members)


def parts_of_shards(
    samples: Dataset, steps: Sequence[Step], context: Context, version: int, samples_each: int
) -> list[Part]:
    """For steps on samples that are already prepared. A part is keyed by its shard's bytes."""
    transform, start, parts = chain(steps, context), 0, []
    sample_bytes = sum(field.sample_bytes for field in samples.fields.values())
    batch_size = 1 if VOLUMES & set(samples.fields) else samples_per_batch(sample_bytes)

    def make(offset: int, start: int, stop: int) -> Batch:
        batch = samples.read(slice(offset + start, offset + stop))
        return transformed(transform, batch, offset + start)

    def cut(offset: int, sha256: str, count: int) -> list[Part]:
        recipe, of_shard = [version, decisive(steps), sha256], partial(make, offset)
        return cut_into_parts(recipe, of_shard, count, samples_each, batch_size, copies_made(steps))

    def key_in(place: int, sha256: str, count: int) -> str | None:
        return next((part.key for part in cut(0, sha256, count)[place:]), None)

    for shard in samples.shards:
        for place, part in enumerate(cut(start, shard.sha256, shard.samples)):
            parts.append(replace(part, source=shard.sha256, key_in=partial(key_in, place)))
        start += shard.samples
    return parts


def transformed(transform: Transform, batch: Batch, first: int) -> Batch:
    """Where the batch is one sample, as a volume is, an error names it by its number `first`."""
    try:
        return transform(batch)
    except LonghaulError as error:
        if len(batch[IDENTITY]) > 1:
            raise
        raise _naming(error, f"number {first}, counted from 0") from None


def _naming(error: LonghaulError, sample: str) -> LonghaulError:
    """On its first line: any others quote the user's code."""
    first, *rest = str(error).split("\n")
    return LonghaulError("\n".join([f"{first} The sample is {sample}.", *rest]))


def _marked(batch: Batch, *, synthetic: bool) -> Batch:
    return batch | {SYNTHETIC: np.full(len(batch[IDENTITY]), synthetic)}


class _MemberFinisher:
    """Runs the steps on one member's sample, and names the member if that fails."""

    def __init__(
        self, samples: MemberSamples, steps: Sequence[Step], context: Context, first: Row
    ) -> None:
        self._samples, self._transform, self._first = samples, chain(steps, context), first
        self.fields = self._fields_of(self._finish(first))

    def __call__(self, row: Row) -> Batch:
        batch = self._finish(row)
        for name, field in self._fields_of(batch).items():
            if field != self.fields[name]:
                raise LonghaulError(
                    f"{self._samples.describe(row)} gives {name} of {_kind(field)}, but "
                    f"{self._first.names[0]} gives {_kind(self.fields[name])}. {self._samples.cure}"
                )
        return batch

    def _fields_of(self, batch: Batch) -> dict[str, Field]:
        fields = {}
        for name, values in sorted(batch.items()):
            sides = (None, None) if name in self._samples.ragged else values.shape[1:][-2:]
            fields[name] = Field(values.dtype, (*values.shape[1:-2], *sides))
        return fields

    def _finish(self, row: Row) -> Batch:
        raw = self._samples.read(row)
        try:
            return _marked(self._transform(raw), synthetic=False)
        except LonghaulError as error:
            raise _naming(error, self._samples.describe(row)) from None


def _kind(field: Field) -> str:
    return f"{describe(field.shape)} {field.dtype}"
