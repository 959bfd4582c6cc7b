"""Reads and writes files of tensors. Loading runs no code, and detects damage."""

import hashlib
import io
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longhaul import durable
from longhaul.errors import LonghaulError

SEAL_BYTES = 64
# Torch does not compress, and weights that someone has zipped again shrink by a tenth or so.
MOST_EXPANSION = 100


def save_tensors(path: Path, value: Any, guard: Callable[[], None]) -> None:
    with durable.replacing(path, guard) as aside:
        aside.write_bytes(_serialised(value))


def load_tensors(path: Path) -> Any:
    """What was saved, on the CPU; None if the file is damaged or holds more than plain values."""
    return _loaded(path.read_bytes(), check_crcs=True)


def write_sealed(path: Path, value: Any) -> None:
    """Torch's format, followed by the sha256 of it, which covers the zip's headers too."""
    data = _serialised(value)
    with path.open("wb") as stream:
        stream.write(data)
        stream.write(_seal(data))


def read_sealed(path: Path) -> Any:
    """What was written, on the CPU; None if any byte has changed or gone."""
    data = path.read_bytes()
    if _seal(memoryview(data)[:-SEAL_BYTES]) != data[-SEAL_BYTES:]:
        return None
    value = _loaded(data[:-SEAL_BYTES], check_crcs=False)
    if value is None:  # To pass over it as damaged would lose its work.
        raise LonghaulError(
            f"{path} is whole, but torch {torch.__version__} cannot load it as plain tensors. Use "
            "the torch that wrote it, with enough memory; or delete it, to do without."
        )
    return value


def plain_state(value: Any, owner: str) -> Any:
    """A user's `state_dict` with only the types that a checkpoint can be loaded with again."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        items = {plain_state(k, owner): plain_state(v, owner) for k, v in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if type(value) in (list, tuple, set):
        return type(value)(plain_state(each, owner) for each in value)
    if isinstance(value, torch.Tensor | torch.Size | torch.dtype | torch.device):
        return value
    if type(value) in (bool, int, float, complex, str, bytes, type(None)):
        return value
    raise LonghaulError(
        f"{owner} has a {type(value).__name__} in its state_dict, which a checkpoint cannot hold. "
        "Keep only tensors, numbers and text there, or lists and dicts of them."
    )


def _loaded(data: bytes, *, check_crcs: bool) -> Any:
    try:
        if data.startswith(b"PK"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            if sum(each.file_size for each in archive.infolist()) > MOST_EXPANSION * len(data):
                return None
            # Each tensor has a CRC, which torch itself does not check.
            if check_crcs and archive.testzip():
                return None
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # the two readers raise almost anything for bytes that they do not expect
        return None


def _serialised(value: Any) -> memoryview:
    # Given a file, torch would write its temporary name into it, and hide a full disk.
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getbuffer()


def _seal(data: memoryview) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
