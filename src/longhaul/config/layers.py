"""Merging config files. Each is a layer, which overrides the earlier ones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from longhaul.config.limits import require_within_limits
from longhaul.config.reading import read_values
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import Origin, origin
from longhaul.fetch.settings import ALGORITHMS

MATRIX, SABATH = "matrix", "sabath"
# A dataset has one of these.
SAMPLE_SOURCES = {"fields", "python", "from_shards"}
# A layer that gives a dataset a `reference` removes these settings from the earlier layers.
REPLACED_BY_REFERENCE = {"files", "fields", "prepare", "allow_missing", "split", "shards"}
SOURCE_KINDS = ("url", "path", "simulate")
# Groups whose `name` selects their class. The paths leave out user-chosen names.
NAMED_KINDS = {("experiments", "model"), ("datasets", "files", "simulate")}
# Groups that may be written as a string: `model: x` means `model: {name: x}`.
NAME_SHORTHANDS = {("python",), ("model",), ("model", "loss")}


@dataclass(frozen=True)
class Layer:
    name: str
    values: dict[str, Any]


def read_layer(path: Path) -> Layer:
    return layer_of(str(path), read_values(path))


def layer_of(name: str, values: Mapping[str, Any]) -> Layer:
    """Nested matrix keys are flattened to dotted ones, so that layers merge on the same keys."""
    values = dict(values)
    require_within_limits(name, values)
    if isinstance(values.get("experiments"), dict):
        values["experiments"] = experiments = dict(values["experiments"])
        for key, each in experiments.items():
            if isinstance(each, dict) and isinstance(each.get(MATRIX), dict):
                location = f"{name}: experiments.{key}.{MATRIX}"
                experiments[key] = each | {MATRIX: _with_dots(location, each[MATRIX])}
    return Layer(name, values)


def _with_dots(location: str, group: dict[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in group.items():
        inner = _with_dots(f"{location}.{key}", value) if isinstance(value, dict) else {}
        for name, item in ({f"{key}.{k}": v for k, v in inner.items()} or {key: value}).items():
            if str(name) in flat:
                raise LonghaulError(f"{location}.{name} is given twice. Keep one.")
            flat[str(name)] = item
    return flat


def merged(layers: Iterable[Layer]) -> dict[str, Any]:
    return reduce(overlay, (layer.values for layer in layers), {})


def overlay(base: Any, over: Any, path: tuple[str, ...] = ()) -> Any:
    """Mappings merge, null removes a key, and anything else replaces what was there."""
    if path[2:] == (SABATH,) and isinstance(over, str):
        over = {"manifest": over}
    if not isinstance(over, dict):
        return over
    if isinstance(base, str) and path[2:] in NAME_SHORTHANDS:
        base = {"name": base}
    both = _still_valid(base, over, path) if isinstance(base, dict) else {}
    for key, value in over.items():
        if value is None:
            both.pop(str(key), None)
        else:
            both[str(key)] = overlay(both.get(str(key)), value, (*path, key))
    return both


def _still_valid(base: dict[str, Any], over: dict[str, Any], path: tuple[str, ...]) -> Any:
    """Drop the settings that `over` makes obsolete, such as those of a model that it replaces."""
    section = path[2:3] if path[:1] == ("datasets",) else ()
    if section == ("split",) and over.get("by", base.get("by")) != base.get("by"):
        return {}
    if path[:1] == ("datasets",) and len(path) == 2:
        outdated = {"reference"} if over.get("files") else set()
        if over.get("reference") and not base.get("reference"):
            outdated = REPLACED_BY_REFERENCE | SAMPLE_SOURCES
        if given := {key for key in SAMPLE_SOURCES if over.get(key)}:
            outdated |= SAMPLE_SOURCES - given
            outdated |= {"reference"} if given != {"fields"} else set()
        return {key: value for key, value in base.items() if key not in outdated}
    has_kinds = path[2:] in NAME_SHORTHANDS or (len(path) % 2 and path[::2] in NAMED_KINDS)
    if has_kinds and over.get("name", base.get("name")) != base.get("name"):
        return {}
    is_source = (section, len(path)) in ((("files",), 4), (("reference",), 3))
    base = _with_confirmation(base, over) if is_source else base
    if is_source and any(over.get(kind) for kind in SOURCE_KINDS):
        outdated = set(SOURCE_KINDS) - set(over)
        if over.get("simulate"):
            outdated |= {"list", "limit", "connections"}
        # A token must not be sent to a host that it was not configured for.
        if base.get("url") and _first_origin(base) != _first_origin(over):
            outdated.add("token_env")
        return {key: value for key, value in base.items() if key not in outdated}
    is_field = section == ("fields",) and len(path) == 4
    if is_field and over and ("raster_step_px" in base) != ("raster_step_px" in over):
        return {}
    if is_field and over.get("run_lengths") is not None and "run_lengths" not in base:
        return {key: value for key, value in base.items() if key == "file"}
    if is_field and (over.get("member") or over.get("members")):
        outdated = {"members"} if over.get("member") else {"member", "sample_axes", "run_lengths"}
        return {key: value for key, value in base.items() if key not in outdated}
    return dict(base)


def _with_confirmation(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Set `confirm` for a new URL with an inherited checksum: it may not be the same file."""
    strongest = next((name for name in ALGORITHMS if (base | over).get(name)), None)
    if strongest is None or strongest in over:
        return {key: value for key, value in base.items() if key != "confirm"}
    old, new = _addresses(base), _addresses(over)
    return base | {"confirm": True} if old and new and not old & new else base


def _addresses(source: dict[str, Any]) -> set[str]:
    given = source.get("url") or source.get("path") or []
    return {str(each).strip() for each in (given if isinstance(given, list) else [given])}


def _first_origin(source: dict[str, Any]) -> Origin | None:
    url = source.get("url")
    return origin(str(url[0] if isinstance(url, list) and url else url))
