"""Files of tensors. Loading one runs no code, and notices damage."""

import hashlib
import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from longhaul import durable

SEAL_BYTES = 64


def save_tensors(path: Path, value: Any, guard: Callable[[], None]) -> None:
    with durable.replacing(path, guard) as aside:
        aside.write_bytes(_serialised(value))


def load_tensors(path: Path) -> Any:
    """What was saved, on the CPU; None if the file is damaged or holds more than plain values."""
    data = io.BytesIO(path.read_bytes())
    try:
        # The file is a zip with a CRC for each tensor, which torch itself does not check.
        if zipfile.is_zipfile(data) and zipfile.ZipFile(data).testzip():
            return None
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # the two readers raise almost anything for bytes that they do not expect
        return None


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
    return torch.load(io.BytesIO(data[:-SEAL_BYTES]), map_location="cpu", weights_only=True)


def _serialised(value: Any) -> memoryview:
    # Given a file, torch would write its temporary name into it, and hide a full disk.
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getbuffer()


def _seal(data: memoryview) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
