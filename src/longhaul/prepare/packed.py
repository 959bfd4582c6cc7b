"""Embeds a small array, such as a mask or a probe, in the JSON of a manifest or a model file."""

import base64
import math
import zlib
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from longhaul.errors import LonghaulError
from longhaul.schema import Settings

MAX_BYTES = 2**30


class PackedArray(Settings):
    dtype: Literal["|b1", "<c8"]
    shape: Annotated[tuple[PositiveInt, ...], Field(max_length=3)]
    content: str  # deflated, in base64

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        content = base64.b64encode(zlib.compress(values.tobytes())).decode()
        return cls(dtype=values.dtype.str, shape=values.shape, content=content)  # type: ignore[arg-type]

    def unpacked(self) -> NDArray[Any]:
        """Returns the array, read-only."""
        return _unpacked(self.dtype, self.shape, self.content)

    def stacked(self, count: int) -> NDArray[Any]:
        return np.broadcast_to(self.unpacked(), (count, *self.shape))


@lru_cache(maxsize=8)
def _unpacked(dtype: str, shape: tuple[int, ...], content: str) -> NDArray[Any]:
    size = min(math.prod(shape) * np.dtype(dtype).itemsize, MAX_BYTES)
    try:
        stored = zlib.decompressobj().decompress(base64.b64decode(content), size)
        return np.frombuffer(stored, dtype).reshape(shape)
    except (ValueError, zlib.error):
        raise LonghaulError(
            "The mask or probe that is stored with a model or its shards is damaged. Get an intact "
            "copy, or have `longhaul verify` find what to make again."
        ) from None
