"""The version of the installed package that provides a module. Nothing is imported."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

from longhaul import durable
from longhaul.own.finding import is_installed
from longhaul.schema import checksum

# Their upgrades change rounding, and must not retrain a week's work. Receipts record them.
UNKEYED = ("numpy", "torch", "longhaul")


def package_version(module: str) -> str | None:
    """None if the module is not installed here, or is Python's own, NumPy's or torch's."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in UNKEYED:
        return None
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for path in (Path(os.path.abspath(place)) for place in places if place):
        if is_installed(path, top) and (version := _version_in(path, module)):
            return version
    return None


def _version_in(path: Path, module: str) -> str | None:
    """`path` is the top module's file or folder. Several packages may share such a folder."""
    top, stem = module.partition(".")[0], module.replace(".", "/")
    others = metadata.distributions(path=[str(path.parent)])
    for group in (metadata.distributions(name=top, path=[str(path.parent)]), others):
        for distribution in group:
            files = (distribution.read_text("RECORD") or "").splitlines()
            if any(line.startswith((f"{stem}/", f"{stem}.")) for line in files):
                return distribution.version + _local_part(distribution, files, top)
    # It was put there by hand, or by an installer that keeps no list of files.
    if path.is_dir() and not any(path.parent.glob(f"{stem}*")):
        return None
    for distribution in metadata.distributions(name=top, path=[str(path.parent)]):
        return distribution.version
    sources = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return f"0+{checksum(list(map(durable.file_digest, sources)))[:12]}"


def _local_part(distribution: metadata.Distribution, files: list[str], top: str) -> str:
    """What was installed from a folder or a repository may change, and keep its version."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.keys() & {"dir_info", "vcs_info"}:
        return ""
    own = sorted(line for line in files if line.startswith(top) and "-info/" not in line)
    return f"+{checksum([line for line in own if '__pycache__' not in line])[:12]}"
