"""Format names and versions, which every stored record carries."""

from numbers import Integral
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError


class NoVersionError(LonghaulError, TypeError):
    """Also a TypeError, so that readers treat it like any other malformed, damaged record."""


def stamp(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"longhaul-{kind}", "format_version": version}


def unstamp(record: Any, kind: str, version: int, path: Path) -> dict[str, Any]:
    """Returns the record without its format fields. Raises if this release cannot read it."""
    ours = stamp(kind, version)
    name = record.get("format") if isinstance(record, dict) else None
    if not isinstance(name, str) or name != ours["format"]:
        raise LonghaulError(f"{path} is not a longhaul {kind}. Move it out of the way.")
    found = record.get("format_version")
    if not isinstance(found, Integral):
        raise NoVersionError(f"{path} is a {kind} with no format_version. Move it out of the way.")
    if int(found) > version:
        raise LonghaulError(
            f"{path} is a {kind} of format {found}, and this longhaul reads up to {version}. "
            "Upgrade longhaul."
        )
    return {name: value for name, value in record.items() if name not in ours}
