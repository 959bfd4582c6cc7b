"""Size limits for a config, before and after its sweeps and manifests are expanded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError

# For one config file or manifest. Keys count as values, and a YAML alias counts as its expansion.
MOST_BYTES = 4 << 20
MOST_VALUES = 100_000
MOST_LEVELS = 32
MOST_KEY_CHARACTERS = 500  # of the whole dotted key
MOST_DIGITS = 100
# A string counts as one more value for every 100 characters.
VALUE_CHARACTERS = 100

# For all sweeps and manifests together.
MOST_POINTS = 10_000
MOST_EXPANDED_VALUES = 2_000_000

MOST_MATRIX_KEYS = 50
MOST_STEPS = 100
MOST_EXPRESSION_CHARACTERS = 10_000
# Planning recurses along a `run` list, and along a chain of `init_from`.
MOST_STAGES = 50
MOST_ANCESTORS = 100

TOO_MANY = (
    f"holds over {MOST_VALUES:,} values, with its aliases written out. Give many files as a folder "
    "or a list, and many experiments as a matrix"
)
TOO_DEEP = f"nests groups and lists over {MOST_LEVELS} deep. Flatten them"


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise LonghaulError(
            f"{path} is over {MOST_BYTES >> 20} MiB, too large for a config or a manifest. Check "
            "that it is the right file."
        )
    return content


def weight(value: Any) -> int:
    """How many values it counts as, not including its items."""
    return 1 + (len(value) // VALUE_CHARACTERS if isinstance(value, str) else 0)


def size_of(value: Any) -> int:
    return sum(weight(each) for each, _, _ in _walk(value))


def require_within_limits(name: str, values: Any) -> None:
    """Call it before any recursion: values that come from Python may contain cycles."""
    size, too_large = 0, 10**MOST_DIGITS
    for each, level, key_characters in _walk(values):
        if (size := size + weight(each)) > MOST_VALUES:
            raise LonghaulError(f"{name} {TOO_MANY}.")
        if level > MOST_LEVELS:
            raise LonghaulError(f"{name} {TOO_DEEP}.")
        if key_characters > MOST_KEY_CHARACTERS:
            raise LonghaulError(
                f"{name} has a key of over {MOST_KEY_CHARACTERS} characters, with those above it. "
                "Shorten it."
            )
        if isinstance(each, int) and abs(each) >= too_large:
            raise LonghaulError(
                f"{name} has a number of over {MOST_DIGITS} digits. Put text in quotes."
            )


def _walk(values: Any) -> Iterator[tuple[Any, int, int]]:
    """Yield each key and value, with its nesting depth and the length of its dotted key."""
    left = [(values, 0, 0)]
    while left:
        yield (top := left.pop())
        each, level, length = top
        if isinstance(each, dict):
            for key, item in each.items():
                longer = length + len(key) + 1 if isinstance(key, str) else length
                left += [(item, level + 1, longer), (key, level + 1, longer)]
        elif isinstance(each, list | tuple):
            left += [(item, level + 1, length) for item in each]
