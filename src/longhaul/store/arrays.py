"""Saves and loads NumPy arrays. Checkpoints are named arrays in one checksummed .npz file."""

import io
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.store.versions import stamp, unstamp


def save_npy(path: Path, values: NDArray[Any], guard: Callable[[], None]) -> None:
    # Writing straight to a file, NumPy misses a full disk in the last few kilobytes.
    content = io.BytesIO()
    np.save(content, values)
    with durable.replacing(path, guard) as aside:
        aside.write_bytes(content.getbuffer())


def save_arrays(
    path: Path,
    kind: str,
    version: int,
    arrays: Mapping[str, NDArray[Any]],
    guard: Callable[[], None],
) -> None:
    record = stamp(kind, version) | dict(arrays)
    # The names are an array too, since a zip's checksums do not cover its directory.
    with durable.replacing(path, guard) as aside, aside.open("wb") as stream:
        np.savez(stream, *record.values(), names=list(record))


def load_arrays(
    path: Path, kind: str, version: int, only: Collection[str] | None = None
) -> dict[str, NDArray[Any]] | None:
    """Returns the named arrays, or `only` some. None if the file is missing or corrupt."""
    try:
        # Read it all first, so that an I/O error is not mistaken for corruption.
        content = io.BytesIO(path.read_bytes())
    except FileNotFoundError:
        return None
    try:
        with zipfile.ZipFile(content) as archive:

            def read(name: str) -> Any:
                # Only reading a member to its end verifies its checksum.
                return np.load(io.BytesIO(archive.read(f"{name}.npy")))[()]

            names = list(map(str, read("names")))
            wanted = {*(names if only is None else only), *stamp(kind, version)}
            record = {name: read(f"arr_{n}") for n, name in enumerate(names) if name in wanted}
    except MemoryError:
        raise
    except Exception:  # A damaged zip raises errors of a dozen kinds.
        return None
    return unstamp(record, kind, version, path)
