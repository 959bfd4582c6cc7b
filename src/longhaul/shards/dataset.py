"""Reads folders of shards as one map-style dataset."""

import copy
import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards import cerebras
from longhaul.shards.format import (
    DENSE,
    MANIFEST_NAME,
    Array,
    Field,
    Indices,
    Shard,
    check_file,
    describe,
    is_count,
    out_of_memory,
)
from longhaul.shards.manifest import Manifest, read_manifest
from longhaul.shards.mapping import Listing
from longhaul.shards.ragged import offsets_of
from longhaul.shards.reader import Reader, default_threads, empty_batch
from longhaul.shards.splits import read_split

Folder = str | os.PathLike[str]
# The index takes memory per sample, so a larger count in a manifest is first checked on disk.
MAX_UNCHECKED_SAMPLES = 2**24


class Dataset:
    """The samples in one folder or several, or those of one split in that split's order.

    It reads the manifests once, when it is opened. It is thread-safe, and can be forked or pickled:
    each process opens its own files as it needs them.
    """

    def __init__(
        self,
        folder: Folder | Iterable[Folder],
        split: str | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        """`threads` decode and check a batch's blocks. The default is one a core, up to four."""
        given = [folder] if isinstance(folder, str | os.PathLike) else folder
        folders = [local_path(each).resolve() for each in given]
        if not folders:
            raise LonghaulError("The list of folders is empty. Give at least one.")
        if threads is not None and not is_count(threads, 1):
            raise LonghaulError(f"threads is {threads!r}. Set it to 1 or more.")
        self._folder, self._decoding_threads = folders[0], threads
        self._folder_count, self._split = len(folders), split
        manifests = [_open(folder) for folder in folders]
        self._listing = _join(folders, manifests)
        self.fields: Mapping[str, Field] = dict(self._listing.fields)
        self.shards: tuple[Shard, ...] = tuple(self._listing.shards)
        self.attributes: Mapping[str, Any] = manifests[0].attributes
        splits = [_split_names(manifest) for manifest in manifests]
        self.splits: tuple[str, ...] = tuple(n for n in splits[0] if all(n in s for s in splits))
        if sum(shard.samples for shard in self.shards) > MAX_UNCHECKED_SAMPLES:
            for path, shard in zip(self._listing.files, self.shards, strict=True):
                check_file(path, shard)
        self._starts = offsets_of([shard.samples for shard in self.shards])
        try:
            self._indices = _split_indices(folders, manifests, split)
        except MemoryError as error:
            raise out_of_memory(self._folder) from error
        self._reader: tuple[int, Reader | cerebras.Reader] | None = None

    @property
    def indices(self) -> Indices:
        """This view's positions in the whole dataset: int64, of shape (len(self),), read-only."""
        return _read_only(self._indices)

    @property
    def shard_starts(self) -> Indices:
        """Each shard's first position in the whole dataset, and then the number of samples."""
        return _read_only(self._starts)

    @property
    def files(self) -> tuple[Path, ...]:
        """The path of each shard."""
        return tuple(self._listing.files)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, key: int | slice | str) -> Any:
        """An integer gives a sample, a slice a batch, and a field's name that field's batch."""
        if isinstance(key, str):
            return self.read(slice(None), [key])[key]
        if isinstance(key, slice):
            return self.read(key)
        return {name: batch[0] for name, batch in self.read([operator.index(key)]).items()}

    def __repr__(self) -> str:
        """Reads no shard."""
        samples, shards = len(self), len(self.shards)
        where = repr(str(self._folder)) + " and others" * (self._folder_count > 1)
        where += f", split {self._split!r}" * (self._split is not None)
        lines = [
            f"{type(self).__name__}({where}): {samples:,} sample{'s' * (samples != 1)}, from "
            f"{shards:,} shard{'s' * (shards != 1)}",
            *(f"  {name}: {field}" for name, field in self.fields.items()),
        ]
        if self.splits and self._split is None:
            lines.append(f"Splits: {', '.join(self.splits)}")
        return "\n".join(lines)

    def read(
        self, indices: ArrayLike | slice, fields: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """A new batch of n samples, for all fields or those named.

        `indices` picks them as NumPy would: a slice, integers of shape (n,) in any order, or a
        mask of shape (len(self),). A dense field gives an array (n, *field.shape), text an
        array (n,) of str objects, and the others a `Ragged` or a `Sparse`.
        """
        return self._gather(self._positions(indices), self._field_names(fields), {})

    def read_into(self, indices: ArrayLike | slice, out: Mapping[str, Array]) -> None:
        """Read the dense fields that `out` names into its arrays, such as pinned memory."""
        names, positions = self._field_names(list(out)), self._positions(indices)
        for name, target in out.items():
            field = self.fields[name]
            if field.kind != DENSE:
                raise LonghaulError(f"Field {name!r} is {field}, and not dense. Use read().")
            shape = (len(positions), *field.shape)
            usable = isinstance(target, np.ndarray) and target.flags.carray
            if not usable or (target.dtype, target.shape) != (field.dtype, shape):
                raise LonghaulError(
                    f"Field {name!r} does not fit its array in out. "
                    f"Give a writable, C-ordered NumPy array of {field.dtype} {shape}."
                )
        if type(self).read is Dataset.read:
            self._gather(positions, names, out)
        else:
            for name, values in self.read(indices, names).items():
                out[name][...] = values

    def in_epoch(self, epoch: int) -> Self:
        """The dataset that a loader reads in that epoch. A subclass may vary it by epoch."""
        return self

    def with_files(self, files: Sequence[Folder]) -> Self:
        """The same samples, read from a copy of each of `self.files`."""
        if len(files) != len(self.shards):
            raise LonghaulError(
                f"{self._folder} has {len(self.shards)} shards, and not {len(files)}. "
                "Give a file for each."
            )
        view = copy.copy(self)
        view._listing = dataclasses.replace(
            self._listing, files=[Path(f).absolute() for f in files]
        )
        return view

    def close(self) -> None:
        """Closes all files. A read in progress finishes, and a later one opens them again."""
        self._reader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None}

    def _gather(
        self, positions: Indices, names: Sequence[str], out: Mapping[str, Array]
    ) -> dict[str, Any]:
        if not len(positions):
            return {name: empty_batch(self.fields[name]) for name in names}
        owned = self._reader
        # A forked child starts afresh: a lock may be held by a thread that it lacks.
        if owned is None or owned[0] != os.getpid():
            owned = self._reader = os.getpid(), self._new_reader()
        numbers = self._starts[1:].searchsorted(positions, side="right")
        return owned[1].gather(numbers, positions - self._starts[numbers], names, out)

    def _new_reader(self) -> Reader | cerebras.Reader:
        if not self._listing.layouts:
            return cerebras.Reader(self._listing)
        return Reader(self._listing, self._decoding_threads or default_threads())

    def _field_names(self, fields: Sequence[str] | None) -> list[str]:
        if isinstance(fields, str):
            raise TypeError(f"fields takes a list of names, such as [{fields!r}]")
        names = list(self.fields if fields is None else fields)
        for name in names:
            if name not in self.fields:
                raise LonghaulError(
                    f"{self._folder} has no field {name!r}. Use one of: {', '.join(self.fields)}."
                )
        return names

    def _positions(self, indices: ArrayLike | slice) -> Indices:
        if isinstance(indices, slice):
            return self._indices[indices]
        chosen = np.asarray(indices)
        if chosen.ndim != 1:
            raise IndexError(f"indices must be a slice or flat, not of shape {chosen.shape}")
        # NumPy takes an empty list for floats, and refuses floats as indices.
        return self._indices[chosen] if chosen.size else self._indices[:0]

    def _allocate(self, count: int, names: Sequence[str]) -> dict[str, Array]:
        return {
            name: np.empty((count, *self.fields[name].shape), self.fields[name].dtype)
            for name in names
        }


def _open(folder: Path) -> Manifest:
    foreign = None if os.path.exists(folder / MANIFEST_NAME) else cerebras.build_manifest(folder)
    return foreign or read_manifest(folder)


def _join(folders: Sequence[Path], manifests: Sequence[Manifest]) -> Listing:
    first, files = manifests[0], []
    for folder, manifest in zip(folders, manifests, strict=True):
        if manifest.fields != first.fields:
            raise LonghaulError(
                f"{folder} holds {describe(manifest.fields)}, but {folders[0]} holds "
                f"{describe(first.fields)}. Open together only folders with the same fields."
            )
        if bool(manifest.layouts) != bool(first.layouts):
            raise LonghaulError(
                f"Only one of {folders[0]} and {folder} has Cerebras's layout. "
                "Convert it with write(new_folder, Dataset(folder))."
            )
        files += [folder / shard.file for shard in manifest.shards]
    shards = [shard for manifest in manifests for shard in manifest.shards]
    layouts = [layout for manifest in manifests for layout in manifest.layouts]
    return Listing(first.fields, files, shards, layouts)


def _split_names(manifest: Manifest) -> list[str]:
    return list(manifest.splits.ranges) if manifest.splits else []


def _split_indices(
    folders: Sequence[Path], manifests: Sequence[Manifest], split: str | None
) -> Indices:
    starts = offsets_of([manifest.samples for manifest in manifests])
    if split is None:
        return np.arange(starts[-1], dtype=np.int64)
    parts = []
    for folder, manifest, start in zip(folders, manifests, starts, strict=False):
        names = _split_names(manifest)
        if manifest.splits is None or split not in names:
            hint = f"Use one of: {', '.join(names)}" if names else "Open it without one"
            raise LonghaulError(f"{folder} has no split {split!r}. {hint}.")
        parts.append(start + read_split(folder, manifest.splits, split, manifest.samples))
    return np.concatenate(parts)


def _read_only(indices: Indices) -> Indices:
    view = indices.view()
    view.flags.writeable = False
    return view
