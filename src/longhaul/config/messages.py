"""Turning a validation error into one sentence that names the file, the key and the fix."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longhaul import registry
from longhaul.config.layers import NAMED_KINDS, SABATH, Layer
from longhaul.errors import LonghaulError
from longhaul.schema import Settings

Location = Sequence[str | int]
# Only the first error is shown, so a message that is slow to compute is given as a function.
ErrorText = str | Callable[[], str]
Faults = Iterator[tuple[Location, ErrorText]]

MESSAGE_CHARACTERS = 2000

WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string": "text",
    "bool": "true or false",
    "dict": "a group of keys and values",
    "model": "a group of keys and values",
    "tuple": "a list",
}


@contextmanager
def on_one_line() -> Iterator[None]:
    """Messages quote the config, which may hold line breaks, terminal codes or pages of text."""
    try:
        yield
    except LonghaulError as error:
        text, half = str(error), MESSAGE_CHARACTERS // 2
        if len(text) > MESSAGE_CHARACTERS:
            text = f"{text[:half]} … {text[-half:]}"
        shown = (each if each.isprintable() else ascii(each)[1:-1] for each in text)
        raise LonghaulError("".join(shown)) from None


def explain(error: ValidationError, root: type[Settings]) -> tuple[Location, str]:
    """The location of the first error, and its message."""
    # A mistyped key also makes the right one missing; the first is the cause.
    details = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    location = details["loc"]
    if details["type"] == "not_a_switch":
        location = (*location, details["ctx"]["key"])
    return location, _problem(details, root)


def file_to_blame(layers: Sequence[Layer], location: Location) -> str:
    """The file to name in an error: the last of those that set the longest prefix of the key."""

    def depth(layer: Layer) -> int:
        value: Any = layer.values
        for reached, key in enumerate(location):
            if not isinstance(value, dict):
                return reached
            # Keys that are not there may be tags, which validation adds.
            if key not in value and not _is_tag(location[: reached + 1]):
                return reached
            value = value.get(key, value)
        return len(location)

    return max(reversed(layers), key=depth).name


def dotted(location: Location) -> str:
    keys = [key for end, key in enumerate(location, 1) if not _is_tag(location[:end])]
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")


def suggestion(word: object, known: Iterable[str]) -> str:
    if not (names := sorted(known)):
        return "Add it."
    close = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."


def no_dataset(name: object, datasets: Iterable[str]) -> str:
    return f"names {name}, which is no dataset. {suggestion(name, datasets)}"


def _is_tag(location: Location) -> bool:
    """Whether the last key is pydantic's tag for a member of a union, and not a setting."""
    has_kinds = tuple(location[::2]) in {("datasets", "split"), *NAMED_KINDS}
    return (has_kinds and len(location) % 2 == 0) or str(location[-1]).startswith(("<", "["))


def _problem(details: ErrorDetails, root: type[Settings]) -> str:
    kind, given, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "extra_forbidden":
        *group, key = details["loc"]
        if key in (known := _settings_at(root, group)):
            return "does not go with the keys beside it. Remove it, or those."
        if key == "success":
            return "belongs to the experiment or dataset, as in success: {train: [...]}. Move it."
        # `sabath` is valid here, though it has been translated away before validation.
        known |= {SABATH} if len(group) == 2 and group[0] in ("datasets", "experiments") else set()
        if not difflib.get_close_matches(str(key).lower(), known):
            for inner in sorted(known & {"train", "resources"}):
                if key in _settings_at(root, [*group, inner]):
                    return f"is not a setting. Did you mean {inner}.{key}?"
        return f"is not a setting. {suggestion(key, known)}"
    if kind == "not_a_switch":
        return "is not a switch, so it cannot be yes, no, true or false. Give it a value."
    if kind == "missing":
        return "is missing. Add it."
    if kind == "value_error":
        return f"{context['error']}."
    if kind == "union_tag_not_found":
        return f"does not say which kind it is. Add {context['discriminator']}."
    if kind == "union_tag_invalid" and isinstance(given, dict) and context["tag"] == "{}":
        blank = next((key for key in ("name", "by") if given.get(key) == {}), "kind")
        return f"has a blank {blank}. Give it a value."
    if kind == "union_tag_invalid":
        known = context["expected_tags"].replace("'", "").split(", ")
        own = " Name one of your own as file.py:name." * (details["loc"][-1] == "model")
        return f"cannot be {context['tag']}. {suggestion(context['tag'], known)}{own}"
    if kind == "string_pattern_mismatch":
        return f"cannot be named {given!r}. Use up to 80 letters, digits, _ and -."
    if given == {}:
        return "is blank. Give it a value, or null to remove it."
    if given in ("None", "none", "nil"):
        return f"cannot be {given}. To leave it unset, write null."
    if kind == "too_short":
        return "is empty. Add an entry."
    if kind == "too_long":
        return f"may have only {context['max_length']} entries, not {context['actual_length']}."
    if kind.endswith(("_type", "_parsing", "_from_float", "_number")):
        wanted = WANTED.get(kind.split("_")[0], "of another type")
        is_sweep = isinstance(given, list) and kind in ("int_type", "float_type")
        fix = " To try each, list them under the experiment's matrix." * is_sweep
        return f"must be {wanted}, not {given!r}.{fix}"
    wish = details["msg"].replace("Input should", "must").replace("String should", "must")
    return f"{wish}, not {given!r}."


def _settings_at(root: type[Settings], location: Location) -> set[str]:
    groups: list[type[Settings]] = [root]
    is_entry_name = False
    for key in location:
        if is_entry_name or isinstance(key, int):
            is_entry_name = False
            continue
        fields = [group.model_fields[key] for group in groups if key in group.model_fields]
        # A step may have the name of another's setting.
        if fields and not any(key in _tags(group) for group in groups[1:]):
            groups = [group for field in fields for group in _groups_in(field.annotation)]
            is_entry_name = getattr(fields[0].annotation, "__origin__", None) is dict
        else:
            tagged = [group for group in groups if key in _tags(group)]
            groups = tagged or _of_plugins(key) or groups
    known = {name for group in groups for name in group.model_fields} - {"step"}
    return known | _added_by_plugins(location)


def _added_by_plugins(location: Location) -> set[str]:
    match location:
        case ["experiments", _, "infer"]:
            specs = registry.plugins().models.values()
            return {name for spec in specs for name in spec.settings.INFER.model_fields}
        case ["datasets", _, "success"]:
            return {stage.name for spec in registry.models().values() for stage in spec.stages}
    return set()


def _of_plugins(name: str) -> list[type[Settings]]:
    kinds = (kind for spec in registry.plugins().models.values() for kind in spec.settings_classes)
    return [kind for kind in kinds if name in _tags(kind)]


def _groups_in(annotation: Any) -> list[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [annotation]
    return [group for argument in get_args(annotation) for group in _groups_in(argument)]


def _tags(group: type[Settings]) -> list[Any]:
    fields = [field for name, field in group.model_fields.items() if name in ("step", "by", "name")]
    return [tag for field in fields for tag in get_args(field.annotation)]
