"""A path as a user gives it to the library or the command."""

import os
import re
from pathlib import Path

from longhaul.errors import LonghaulError

# pathlib leaves one of an address's two slashes.
ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(given: str | os.PathLike[str]) -> Path:
    """Taken as it stands, s3://bucket would be a folder named `s3:`, and ~/data one named `~`."""
    text = os.fspath(given)
    if scheme := ADDRESS.match(text):
        raise LonghaulError(
            f"{scheme[0]}/… is an address, and only a path on this machine will do. Use a local "
            "folder, and copy to or from the address."
        )
    return Path(os.path.expanduser(text))
