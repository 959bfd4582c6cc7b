"""Normalises the paths that users pass to the library or the command line."""

import os
import re
from pathlib import Path

from longhaul.errors import LonghaulError

# Matches one slash, since pathlib collapses the two of a URL.
ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def local_path(given: str | os.PathLike[str]) -> Path:
    """Expand ~ and reject URLs. Otherwise s3://bucket and ~/data would be folders `s3:` and `~`."""
    text = os.fspath(given)
    if scheme := ADDRESS.match(text):
        raise LonghaulError(
            f"{scheme[0]}/… is an address, but a path on this machine is needed. Use a local "
            "folder, and copy to or from the address."
        )
    return Path(os.path.expanduser(text))
