"""Turns file system errors into messages that say how to fix them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError

HINTS = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the limit on a file's size (`ulimit -f`), or choose another file system",
    errno.EACCES: "Get permission, or choose another folder",
    errno.EROFS: "Choose a folder that can be written",
    errno.ESTALE: "Check that the file system is mounted",
}


def describe_os_error(error: OSError, default_path: str) -> str:
    """Formats an OSError. `default_path` is reported if the error names no file."""
    number = error.errno or 0
    # HDF5's own message is a page of its internals.
    cause = os.strerror(number) if number in HINTS else error.strerror or error
    hint = HINTS.get(number, "Fix that")
    return f"{error.filename or default_path}: {cause}. {hint}, and run the same command."


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Reports OSErrors from writes during planning. Jobs have their own handler for all errors."""
    try:
        yield
    except OSError as error:
        raise LonghaulError(describe_os_error(error, str(folder))) from None
