"""Quoting a log."""

import os
from pathlib import Path

LINES, BYTES = 8, 4000


def last_lines(path: Path) -> str:
    """To follow a message. Empty if the log is."""
    try:
        with path.open("rb") as stream:
            stream.seek(max(0, path.stat().st_size - BYTES))
            lines = stream.read().decode(errors="replace").splitlines()[-LINES:]
    except OSError:
        return ""
    heading = f"\nThe last lines of {os.path.realpath(path)}:" if lines else ""
    return heading + "".join(f"\n    {line}" for line in lines)
