"""Every record that we store says which format it is in."""

from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError


def stamp(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"longhaul-{kind}", "format_version": version}


def unstamp(record: Any, kind: str, version: int, path: Path) -> dict[str, Any]:
    """The record less its stamp, if this release can read it."""
    if not isinstance(record, dict) or record.get("format") != f"longhaul-{kind}":
        raise LonghaulError(f"{path} is not a longhaul {kind}. Move it out of the way.")
    if record["format_version"] > version:
        raise LonghaulError(
            f"{path} is a {kind} of format {record['format_version']}, and this longhaul reads "
            f"up to {version}. Upgrade longhaul."
        )
    return {name: value for name, value in record.items() if name not in stamp(kind, version)}
