"""Splits a dataset's preparation into parts, each keyed only by what decides its own samples."""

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
    chain,
    copies_made,
    describe,
    step_errors,
)
from longhaul.schema import checksum, key_settings
from longhaul.shards import Dataset, Field, Ragged, Sparse

# Raw bytes per batch and worker. A small batch bounds memory use, and stays in the CPU cache.
BATCH_BYTES = 2**23


@dataclass(frozen=True)
class Part:
    key: str
    start: int
    stop: int
    batch_size: int
    make: Maker
    # For a part that can grow: the key that it would have with only its first n samples.
    key_of_first: Callable[[int], str] | None = None
    # Needed if a field is not dense, since its schema then cannot be inferred from a batch.
    fields: Mapping[str, Field] | None = None
    # For a part made from a shard: that shard's sha256; and a function that gives the key of the
    # part at the same offset in another shard, from that shard's sha256 and sample count.
    source: str | None = None
    key_in: Callable[[str, int], str | None] | None = None
    # All the files that it reads, if known. Only these need to be checked for changes.
    reads: frozenset[Path] | None = None

    def batches(self) -> Iterator[Batch]:
        for start in range(self.start, self.stop, self.batch_size):
            yield self.make(start, min(start + self.batch_size, self.stop))


def samples_per_batch(sample_bytes: int) -> int:
    return max(BATCH_BYTES // sample_bytes, 1)


def batch_size_for(fields: Mapping[str, Field]) -> int:
    """How many stored samples to read at once. One, if their size is not known."""
    if any(field.kind != "dense" for field in fields.values()):
        return 1
    return samples_per_batch(max(sum(field.sample_bytes for field in fields.values()), 1))


def fields_of(batch: Batch) -> dict[str, Field]:
    def field(values: Any) -> Field:
        if isinstance(values, Ragged | Sparse):
            kind = "sparse" if isinstance(values, Sparse) else None
            return Field(values.values.dtype, values.field_shape or (), kind)
        return Field(str if values.dtype == object else values.dtype, values.shape[1:])

    return {name: field(batch[name]) for name in sorted(batch)}


def cut_into_parts(
    recipe: Any, make: Maker, count: int, each: int, batch_size: int, copies: int = 1
) -> list[Part]:
    """Splits `count` samples into parts of up to `each`.

    `recipe` is a JSON value of everything that decides a part, except its range. `make` returns
    `copies` samples for each input sample, and those stay in one part.
    """
    each, count = max(each // copies, 1) * copies, count * copies
    ranges = [(start, min(start + each, count)) for start in range(0, count, each)]

    def make_copies(start: int, stop: int) -> Batch:
        return make(start // copies, stop // copies)

    # Hash it once, since it may list every file of a stack.
    digest = checksum(recipe)
    return [
        Part(checksum([digest, *span]), *span, batch_size * copies, make_copies) for span in ranges
    ]


def stable_starts(identities: NDArray[np.uint64], max_size: int) -> list[int]:
    """Returns content-defined part boundaries, so that inserting a sample moves only nearby ones.

    A run of more than `max_size` samples is cut before its lowest identity. So whether a sample
    starts a part depends only on the `max_size` samples on either side. Parts are half full on
    average.
    """
    starts, runs = [], [(0, len(identities))]
    while runs:
        start, stop = runs.pop()
        if stop - start <= max_size:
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
        """Returns the parts of the measured samples, then those of each step that adds samples."""
        # An upsampled volume is many times its raw size.
        batch_size = 1 if VOLUMES & set(self.fields) else samples_per_batch(samples.bytes_each)

        def read(start: int, stop: int) -> Batch:
            return samples.read(start, stop) | {IDENTITY: np.arange(start, stop, dtype=np.uint64)}

        measured, copies = self._with_steps(read, 0, synthetic=False), copies_made(self.steps)
        # The detector is estimated from files that a part may not read, so it is in the key.
        detector = {"detector": key_settings(samples.detector)} if samples.detector else {}
        parts = cut_into_parts(
            self._recipe(None) | detector, measured, samples.count, samples_each, batch_size, copies
        )
        parts = self._with_reads(parts, samples.count, copies)
        for index, step in enumerate(self.steps):
            if isinstance(step, AddingStep):
                recipe, added = self._recipe(index), self._adding(read, index, step)
                parts += cut_into_parts(recipe, added, step.count, samples_each, batch_size)
        return parts

    def synthetic_parts(self, samples_each: int) -> list[Part]:
        """Returns the parts of a dataset with no fields, whose first step generates all samples."""
        step = self.steps[0]
        assert isinstance(step, AddingStep)
        with step_errors(self.context.files, step):
            make = step.bind_maker(self.context, None)
        batch_size = samples_per_batch(sum(values.nbytes for values in make(0, 1).values()))
        finished = self._with_steps(make, 1, synthetic=True)
        return cut_into_parts(self._recipe(0), finished, step.count, samples_each, batch_size)

    def member_parts(
        self, samples: MemberSamples, samples_each: int, left_out: Container[int]
    ) -> list[Part]:
        """Returns parts that are keyed by their own members, so adding files does not change them.

        Dropping the rows in `left_out` does not move any boundary.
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
        finish = _MemberTransform(samples, self.steps, self.context, groups[0][0])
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
        """For stacks with one file per sample, records which files each part reads."""
        fields = (field for field in self.fields.values() if isinstance(field, MembersField))
        stacks = [list(images_among(self.context.files, field).values()) for field in fields]
        stacks = [stack for stack in stacks if len(stack) == count]
        # Every part reads a stack's first file, which gives the shape of all.
        per_sample = Counter(member for stack in stacks for member in stack[1:])
        shared = list(Counter(self._members(self.steps)) - per_sample)

        def reads(part: Part) -> frozenset[Path] | None:
            rows = slice(part.start // copies, part.stop // copies)
            return _paths([*shared, *(member for stack in stacks for member in stack[rows])])

        return [replace(part, reads=reads(part)) for part in parts] if stacks else parts

    def _members(self, steps: Sequence[Step]) -> list[Member]:
        """Returns the members that are read as shared arrays, and not as a single sample's file."""
        files = self.context.files
        refs = [ref for step in steps for ref in step.arrays()]
        whole = [files.find(each) for ref in refs for each in product_refs(ref, files)]
        return members_read(self.fields, files) + whole

    def _adding(self, read: Maker, index: int, step: AddingStep) -> Maker:
        example = chain(self.steps[:index], self.context)(read(0, 1))
        with step_errors(self.context.files, step):
            make = step.bind_maker(self.context, example)
        return self._with_steps(make, index + 1, synthetic=True)

    def _with_steps(self, read: Maker, first_step: int, *, synthetic: bool) -> Maker:
        transform = chain(self.steps[first_step:], self.context)
        return lambda start, stop: _with_synthetic_flag(
            transformed(transform, read(start, stop), start), synthetic=synthetic
        )

    def _recipe(self, added_by: int | None) -> dict[str, Any]:
        """Returns everything that decides a part, except its range or its members.

        Inputs are keyed by their bytes, since a recomputed one may have rounded differently.
        """
        steps = [
            step
            for index, step in enumerate(self.steps)
            if index == added_by or not isinstance(step, AddingStep)
        ]
        return {
            "version": self.version,
            "fields": key_settings(dict(self.fields)),
            # Without the count, so that raising it makes only the new parts.
            "steps": [key_settings(step) | {"count": None} for step in steps],
            "arrays": [member.digest for member in self._members(steps)],
            "tasks": [self.task_digests[role] for step in steps for role in step.tasks()],
        }


def _paths(members: Sequence[Member]) -> frozenset[Path] | None:
    """Returns the members' paths, or None if one of them links to other files."""
    has_links = any(member.digest != member.sha256 for member in members)
    return None if has_links else frozenset(member.path for member in members)


def parts_of_shards(
    samples: Dataset, steps: Sequence[Step], context: Context, version: int, samples_each: int
) -> list[Part]:
    """Returns parts that apply steps to prepared samples. Each is keyed by its shard's bytes."""
    transform, start, parts = chain(steps, context), 0, []
    batch_size = 1 if VOLUMES & set(samples.fields) else batch_size_for(samples.fields)

    def make(offset: int, start: int, stop: int) -> Batch:
        batch = samples.read(slice(offset + start, offset + stop))
        return transformed(transform, batch, offset + start)

    def cut(offset: int, sha256: str, count: int) -> list[Part]:
        recipe, of_shard = [version, key_settings(steps), sha256], partial(make, offset)
        return cut_into_parts(recipe, of_shard, count, samples_each, batch_size, copies_made(steps))

    def key_in(place: int, sha256: str, count: int) -> str | None:
        return next((part.key for part in cut(0, sha256, count)[place:]), None)

    for shard in samples.shards:
        for place, part in enumerate(cut(start, shard.sha256, shard.samples)):
            parts.append(replace(part, source=shard.sha256, key_in=partial(key_in, place)))
        start += shard.samples
    return parts


def transformed(transform: Transform, batch: Batch, first: int) -> Batch:
    """Applies `transform`. For a batch of one, such as a volume, errors give its index `first`."""
    try:
        return transform(batch)
    except LonghaulError as error:
        if len(batch[IDENTITY]) > 1:
            raise
        raise _with_sample_name(error, f"number {first}, counted from 0") from None


def _with_sample_name(error: LonghaulError, sample: str) -> LonghaulError:
    """Adds the sample to an error's first line. Any further lines quote the user's code."""
    first, *rest = str(error).split("\n")
    return LonghaulError("\n".join([f"{first} The sample is {sample}.", *rest]))


def _with_synthetic_flag(batch: Batch, *, synthetic: bool) -> Batch:
    return batch | {SYNTHETIC: np.full(len(batch[IDENTITY]), synthetic)}


class _MemberTransform:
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
                    f"{self._samples.describe(row)} gives {name} of {_describe_field(field)}, but "
                    f"{self._first.names[0]} gives {_describe_field(self.fields[name])}. "
                    f"{self._samples.hint}"
                )
        return batch

    def _fields_of(self, batch: Batch) -> dict[str, Field]:
        fields = fields_of(batch)
        for name in fields.keys() & self._samples.ragged:
            fields[name] = Field(fields[name].dtype, (*fields[name].shape[:-2], None, None))
        return fields

    def _finish(self, row: Row) -> Batch:
        raw = self._samples.read(row)
        try:
            return _with_synthetic_flag(self._transform(raw), synthetic=False)
        except LonghaulError as error:
            raise _with_sample_name(error, self._samples.describe(row)) from None


def _describe_field(field: Field) -> str:
    return f"{describe(field.shape)} {field.dtype}"
