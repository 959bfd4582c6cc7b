"""The constants, types and errors that the readers and writers of shards share."""

import math
import os
import reprlib
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from zlib_ng import zlib_ng

from longhaul.errors import LonghaulError

FORMAT_VERSION = 1
VERSION_KEY = "longhaul_format"
MANIFEST_NAME = "manifest.json"
CHECKSUM_GROUP = "_checksums"
KINDS = DENSE, RAGGED, SPARSE, TEXT = "dense", "ragged", "sparse", "text"
# NumPy's letters for bool, signed and unsigned integers, floats and complex numbers.
NUMBER_KINDS = "biufc"
# HDF5 allows 32 axes, and the sample axis is one of them.
MAX_AXES = 31
MAX_SAMPLE_BYTES = 2**40
# Reading one sample checksums, and may decompress, its whole block, so blocks stay small.
MAX_BLOCK_SAMPLES = 1024
# The largest plausible compression ratio. zstd at its best reaches a third of this.
MAX_EXPANSION = 100_000

Array = NDArray[Any]
Indices = NDArray[np.int64]


@dataclass(frozen=True, init=False)
class Field:
    """One named part of every sample. `shape` leaves out the sample axis.

    An axis of size None varies between samples, which makes the field ragged unless `kind` is
    "sparse". `Field(str)` is text.
    """

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]  # of int or None
    kind: str

    def __init__(
        self, dtype: DTypeLike, shape: Sequence[int | None] = (), kind: str | None = None
    ) -> None:
        native, sizes = _normalise_dtype(dtype), _normalise_shape(shape)
        implied = TEXT if native.kind == "U" else RAGGED if None in sizes else DENSE
        if implied == TEXT and sizes:
            raise LonghaulError("A text field holds one string per sample. Leave its shape out.")
        if kind not in (None, implied) and (kind != SPARSE or not sizes):
            raise LonghaulError(
                f"A field of {native} {sizes} cannot be of the kind {kind!r}. Leave the kind out, "
                'or give "sparse" for numbers with at least one axis.'
            )
        self.__dict__.update(dtype=native, shape=sizes, kind=kind or implied)

    @property
    def sample_bytes(self) -> int:
        """The size of one sample of a dense field."""
        if self.kind != DENSE:
            raise LonghaulError(f"Samples of {self} vary in size. Use a dense field.")
        return self.dtype.itemsize * int(math.prod(self.shape))

    def __str__(self) -> str:
        if self.kind == TEXT:
            return TEXT
        return f"{'sparse ' if self.kind == SPARSE else ''}{self.dtype} {self.shape}"


@dataclass(frozen=True)
class Shard:
    """One HDF5 file of a dataset. `file` is a bare name, without a folder."""

    file: str
    samples: int
    bytes: int
    sha256: str


def _normalise_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError):
        found = np.dtype(object)
    if found.kind in "UT":
        return np.dtype(str)
    if found.kind not in NUMBER_KINDS:
        raise LonghaulError(f"A field cannot hold {dtype!r}. Use a NumPy number type, bool or str.")
    return np.dtype(found.newbyteorder("=").str)


def _normalise_shape(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    if not isinstance(shape, Sequence) or not all(n is None or is_count(n) for n in shape):
        raise LonghaulError(
            f"{shape!r} is not a field's shape. Give a tuple of sizes, with None for one that "
            "varies, such as (None, 3)."
        )
    if len(shape) > MAX_AXES:
        raise LonghaulError(f"A field cannot have {len(shape)} axes. Give it up to {MAX_AXES}.")
    return tuple(None if size is None else int(size) for size in shape)


def is_count(value: object, minimum: int = 0) -> bool:
    return isinstance(value, int | np.integer) and minimum <= int(value) < 2**63


def is_field_name(name: object) -> bool:
    printable = isinstance(name, str) and name.isprintable() and "/" not in name
    return printable and name not in ("", ".", CHECKSUM_GROUP)


def check_field_names(where: Path, names: Sequence[object]) -> None:
    if not names:
        raise LonghaulError(f"{where}: there is no field to store. Give at least one named array.")
    for name in names:
        if not is_field_name(name):
            raise LonghaulError(
                f"{where}: {name!r} cannot name a field. Use printable text without '/', "
                f"other than '.' and {CHECKSUM_GROUP!r}."
            )


def array_names(name: str, field: Field) -> list[str]:
    """Return the HDF5 paths of the arrays that store a field."""
    parts = {
        RAGGED: ("offsets", "shapes", "values"),
        SPARSE: ("indices", "offsets", "shapes", "values"),
        TEXT: ("offsets", "values"),
    }
    return [name] if field.kind == DENSE else [f"{name}/{part}" for part in parts[field.kind]]


def describe(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name}: {field}" for name, field in fields.items())


def as_bytes(values: Array) -> NDArray[np.uint8]:
    """A flat view of a C-ordered array's bytes."""
    return values.reshape(-1).view(np.uint8)


def block_checksum(block: Array) -> int:
    """The CRC-32 of a C-ordered array's bytes."""
    return zlib_ng.crc32(as_bytes(block).data)


class DamagedError(LonghaulError):
    """A file is corrupt or missing, as opposed to intact but unsupported."""


def damaged(path: Path, problem: str) -> DamagedError:
    return DamagedError(f"{path} {problem}. Restore it from a copy, or build the dataset again.")


def out_of_memory(path: Path) -> LonghaulError:
    return LonghaulError(
        f"{path} takes more memory to read than this process may have. Allow more, or check "
        "whether it is damaged."
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Convert any failure to read `path` into a LonghaulError that names it and says what to do."""
    try:
        yield
    except FileNotFoundError as error:
        raise damaged(path, "is missing") from error
    except MemoryError as error:
        raise out_of_memory(path) from error
    # HDF5 reports corruption as any of these, depending on where it finds it.
    except (OSError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:
            raise LonghaulError(
                f"{path} cannot be read: {os.strerror(error.errno)}. Check the file, its "
                "permissions and the system's limits, then try again."
            ) from error
        # str() would put quotes around a KeyError's message.
        cause = error.args[0] if isinstance(error, KeyError) and error.args else error
        raise damaged(path, f"is damaged ({cause})") from error


def stat_regular_file(path: Path) -> os.stat_result:
    """Stat `path`, and reject anything but a regular file. Call it inside `reading`.

    Opening a FIFO would block for ever, and a device may never reach its end.
    """
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise damaged(path, "is not a plain file")
    return status


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Read a file of at most `max_bytes`. Call it inside `reading`."""
    if (size := stat_regular_file(path).st_size) > max_bytes:
        raise damaged(path, f"has {size:,} bytes, more than the limit of {max_bytes:,}")
    return path.read_bytes()


def check_file(path: Path, shard: Shard) -> os.stat_result:
    with reading(path):
        status = stat_regular_file(path)
    check_size(path, shard, status)
    return status


def check_size(path: Path, shard: Shard, status: os.stat_result) -> None:
    if status.st_size != shard.bytes:
        raise damaged(path, f"has {status.st_size:,} bytes, but was written with {shard.bytes:,}")


def check_version(path: Path, version: object) -> None:
    if not isinstance(version, int | np.integer) or version < 1:
        raise damaged(path, "has no longhaul format version")
    if version > FORMAT_VERSION:
        raise LonghaulError(
            f"{path} has format version {version}, and this longhaul reads up to version "
            f"{FORMAT_VERSION}. Upgrade longhaul."
        )


def parse_field(path: Path, name: str, dtype: str, shape: Sequence[int | None], kind: str) -> Field:
    """Validate a field's description that was read from a file. Call it inside `reading`."""
    if kind not in KINDS:
        raise LonghaulError(
            f"{path}: field {name!r} is of the kind {kind!r}, which this longhaul cannot read. "
            "Upgrade longhaul."
        )
    try:
        field = Field(dtype, shape, kind)
    except LonghaulError as error:
        raise ValueError(f"field {name!r} is {kind} {dtype} {reprlib.repr(shape)}") from error
    # Count a zero-length axis as 1, or it would hide huge sizes on the other axes.
    size = math.prod(side or 1 for side in field.shape) * field.dtype.itemsize
    if kind != SPARSE and size > MAX_SAMPLE_BYTES:
        raise ValueError(f"field {name!r} is {field}, which is too large for a sample")
    if not np.dtype(dtype).isnative:
        raise LonghaulError(f"{path} has another machine's byte order. Build the dataset here.")
    return field
