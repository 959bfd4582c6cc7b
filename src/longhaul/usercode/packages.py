"""Finds the version of the installed package that provides a module, without importing it."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

from longhaul import durable
from longhaul.schema import checksum
from longhaul.usercode.finding import find_spec, is_installed

# Upgrading these only changes rounding, and must not cause retraining. Receipts record them.
UNKEYED = ("numpy", "torch", "longhaul")


def package_version(module: str) -> str | None:
    """Returns None for the standard library, for `UNKEYED`, and for a module not installed here."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in UNKEYED:
        return None
    spec = find_spec(top)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for path in (Path(os.path.abspath(place)) for place in places if place):
        if is_installed(path, top) and (version := _version_in(path, module)):
            return version
    return None


def _version_in(path: Path, module: str) -> str | None:
    """`path` is the top-level module's file or folder, which several distributions may share."""
    top, stem = module.partition(".")[0], module.replace(".", "/")
    others = metadata.distributions(path=[str(path.parent)])
    for group in (metadata.distributions(name=top, path=[str(path.parent)]), others):
        for distribution in group:
            files = (distribution.read_text("RECORD") or "").splitlines()
            if any(line.startswith((f"{stem}/", f"{stem}.")) for line in files):
                return distribution.version + _local_version(distribution, files, top)
    # No RECORD lists it: it was copied by hand, or its installer writes none.
    if path.is_dir() and not any(path.parent.glob(f"{stem}*")):
        return None
    for distribution in metadata.distributions(name=top, path=[str(path.parent)]):
        return distribution.version
    sources = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return f"0+{checksum(list(map(durable.file_digest, sources)))[:12]}"


def _local_version(distribution: metadata.Distribution, files: list[str], top: str) -> str:
    """Returns a `+hash` suffix for a package that was installed from a folder or repository, since
    its files can change while its version stays the same."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.keys() & {"dir_info", "vcs_info"}:
        return ""
    listed = sorted(line for line in files if line.startswith(top) and "-info/" not in line)
    return f"+{checksum([line for line in listed if '__pycache__' not in line])[:12]}"
