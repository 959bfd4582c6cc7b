"""Validates and applies the options that `write` and `export_cerebras` share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.progress import Progress
from longhaul.shards.format import is_count

# A temporary file keeps only 100 characters of the final name, and `clean` needs the whole name.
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
    """Split `samples` evenly over at most `files` non-empty files: (10, 3) gives [0, 3, 6, 10]."""
    files = min(files, samples)
    return [0] + [samples * (number + 1) // files for number in range(files)]


@contextmanager
def progress_callback(folder: Path, samples: int | None, shown: bool) -> Iterator[Advance]:
    if shown:
        with Progress(folder.name, samples, "samples") as progress:
            yield progress.advance
    else:
        yield lambda _: None
