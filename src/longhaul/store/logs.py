"""Quotes the end of a log in an error message."""

import os
from pathlib import Path

LINES, BYTES = 8, 4000


def last_lines(path: Path) -> str:
    """Returns the log's last lines, to append to a message, or "" if there are none."""
    try:
        with path.open("rb") as stream:
            stream.seek(max(0, path.stat().st_size - BYTES))
            lines = stream.read().decode(errors="replace").splitlines()[-LINES:]
    except OSError:
        return ""
    heading = f"\nThe last lines of {os.path.realpath(path)}:" if lines else ""
    return heading + "".join(f"\n    {line}" for line in lines)
