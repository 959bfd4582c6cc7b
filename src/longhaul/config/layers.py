"""Reading config files, and laying each over those before it."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from longhaul.config.dataset import SOURCE_KINDS
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import Origin, origin

# Their values stay as typed: YAML would read a checksum of digits alone as a number.
TEXT_KEYS = {
    "md5", "sha1", "sha256", "member", "members", "array", "path", "file", "field", "dataset",
    "datasets", "store", "results", "account", "partition", "qos", "constraint", "gpu_model",
    "setup", "container",
}  # fmt: skip
# A reference dataset takes the place of these.
DONE_BY_EXPORT = {"files", "fields", "prepare", "allow_missing", "split", "shards"}
# Settings whose `name` picks their kind, less the names of the user's that lie between these keys.
NAMED_KINDS = {("experiments", "model"), ("datasets", "files", "simulate")}
# YAML reads 010 as 8, and 1:30 as 90. As text, the first is 10 and the second an error.
MISREAD_NUMBER = re.compile(r"[-+]?(0\d+|[\d.]+:[\d:.]+)")
TEXT_TAG, NULL_TAG, MAP_TAG, MERGE_TAG = (
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "map", "merge")
)


@dataclass(frozen=True)
class Layer:
    name: str
    values: dict[str, Any]


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for place, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode) or key.tag == MERGE_TAG:
                continue
            if key.value in seen:
                problem = f"{key.value} is given twice, and the first would be lost"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = TEXT_TAG
            # A group whose lines are all commented out must not remove the group, as null does.
            if value.tag == NULL_TAG and not value.value:
                node.value[place] = (key, yaml.MappingNode(MAP_TAG, []))
            is_text = key.value in TEXT_KEYS
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                is_scalar = isinstance(item, yaml.ScalarNode) and item.tag != NULL_TAG
                if is_scalar and (is_text or MISREAD_NUMBER.fullmatch(item.value)):
                    item.tag = TEXT_TAG
        return node


def read_layer(path: Path) -> Layer:
    try:
        content = path.read_bytes()
        _refuse_no_break_spaces(path, content)
        values = yaml.load(content, _Loader)
    except OSError as error:
        raise LonghaulError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_alias = "alias" in f"{error.context} {error.problem}"
        cure = 'put a pattern in quotes, as "*"' if is_alias else "indent with spaces"
        raise LonghaulError(
            f"{path}{line}: {error.problem}. Correct the YAML there; {cure}."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise LonghaulError(f"{path} is not YAML ({cause}). Save it as UTF-8 text.") from None
    if not isinstance(values, dict | None):
        raise LonghaulError(f"{path} must hold keys and values, such as `experiments:`.")
    return Layer(str(path), values or {})


def _refuse_no_break_spaces(path: Path, content: bytes) -> None:
    """They come with pasted text. YAML takes them for letters, and blames a later line."""
    for number, line in enumerate(content.decode(errors="replace").splitlines(), 1):
        if re.match(r"[ -]*\xa0|[^#]*:\xa0", line):
            raise LonghaulError(f"{path}, line {number} has a no-break space. Type a plain one.")


def overlay(base: Any, over: Any, path: tuple[str, ...] = ()) -> Any:
    """Mappings merge, null removes a key, and anything else replaces what was there."""
    if not isinstance(over, dict):
        return over
    merged = _still_valid(base, over, path) if isinstance(base, dict) else {}
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[str(key)] = overlay(merged.get(key), value, (*path, key))
    return merged


def _still_valid(base: dict[str, Any], over: dict[str, Any], path: tuple[str, ...]) -> Any:
    """The part of `base` that keeps its meaning, where `over` picks another kind of thing."""
    section = path[2:3] if path[:1] == ("datasets",) else ()
    if section == ("split",) and over.get("by", base.get("by")) != base.get("by"):
        return {}
    if path[:1] == ("datasets",) and len(path) == 2:
        outdated = {"reference"} if over.get("files") else set()
        if over.get("reference") and not base.get("reference"):
            outdated = DONE_BY_EXPORT
        return {key: value for key, value in base.items() if key not in outdated}
    has_kinds = len(path) % 2 and path[::2] in NAMED_KINDS
    if has_kinds and over.get("name", base.get("name")) != base.get("name"):
        return {}
    is_source = (section, len(path)) in ((("files",), 4), (("reference",), 3))
    if is_source and any(over.get(kind) for kind in SOURCE_KINDS):
        outdated = set(SOURCE_KINDS) - set(over)
        if over.get("simulate"):
            outdated |= {"list", "limit", "connections"}
        # A token is meant for the host that it was written beside.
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


def _first_origin(source: dict[str, Any]) -> Origin | None:
    url = source.get("url")
    return origin(str(url[0] if isinstance(url, list) and url else url))
