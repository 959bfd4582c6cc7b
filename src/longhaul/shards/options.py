"""The options that writing and exporting share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.progress import Progress
from longhaul.shards.format import is_count

# A file that is being written keeps 100 characters of its name, which clean-up needs whole.
MAX_NAME_BYTES = 56

Advance = Callable[[int], None]


def check_count(folder: Path, option: str, value: object) -> None:
    if not is_count(value, 1):
        raise LonghaulError(f"{folder}: {option} is {value!r}. Give an integer of 1 or more.")


def check_name(folder: Path, option: str, name: object) -> None:
    usable = isinstance(name, str) and name.isprintable() and re.fullmatch(r"[^./\\][^/\\]*", name)
    if not usable or len(str(name).encode()) > MAX_NAME_BYTES:
        raise LonghaulError(
            f"{folder}: the {option} {name!r} cannot start a file's name. "
            f"Use 1 to {MAX_NAME_BYTES} characters, with no slash and no dot in front."
        )


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LonghaulError(
            f"{folder} cannot be written to: {error.strerror}. Choose another folder."
        ) from error


def even_bounds(samples: int, files: int) -> list[int]:
    """Where each of up to that many files starts, and where the last stops. None is empty."""
    files = min(files, samples)
    return [0] + [samples * (number + 1) // files for number in range(files)]


@contextmanager
def counting(folder: Path, samples: int | None, shown: bool) -> Iterator[Advance]:
    if shown:
        with Progress(folder.name, samples, "samples") as progress:
            yield progress.advance
    else:
        yield lambda _: None
