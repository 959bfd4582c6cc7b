"""Sweeps: an experiment with a `matrix` becomes one for each combination of values."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from longhaul.config import limits
from longhaul.config.layers import MATRIX, SABATH, Layer, overlay
from longhaul.config.messages import Location, dotted, file_to_blame, suggestion
from longhaul.config.points import Point, as_text, point_name
from longhaul.errors import LonghaulError
from longhaul.schema import NAME_PATTERN

DATASET = "dataset"
KEY_PATTERN = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[\d+\])*")


class _NoSuchItem(Exception):
    """A matrix key points into a list, but does not select exactly one item."""


@dataclass(frozen=True)
class _Origin:
    """The sweep point that an experiment or a dataset was generated for."""

    point: Point
    base: tuple[str, str]  # the section and name of the entry that it was copied from
    settings_set: dict[str, str]  # matrix key → the dotted name of the setting that it sets


@dataclass
class Expansion:
    """The config with its sweeps expanded. It maps errors back to what the user wrote."""

    layers: Sequence[Layer]
    values: dict[str, Any]
    _origins: dict[tuple[str | int, ...], _Origin] = field(default_factory=dict)
    _point_count: int = 0
    _size: int = 0  # the number of values that expansion has added

    def grow(self, size: int, location: Location) -> None:
        self._size += size
        if self._size > limits.MOST_EXPANDED_VALUES:
            problem = (
                f"takes the config past {limits.MOST_EXPANDED_VALUES:,} values, with its sweeps "
                "and manifests written out. Divide them among several config files."
            )
            raise LonghaulError(self.message(location, problem))

    def message(self, location: Location, problem: str, others: Sequence[Location] = ()) -> str:
        """Name the file and key as the user wrote them. `others` locates all errors found."""
        origin = self._origins.get(tuple(location[:2]))
        if origin is None:
            return f"{file_to_blame(self.layers, location)}: {dotted(location)} {problem}"
        point, written = origin.point, (*origin.base, *location[2:])
        name = dotted(written).removeprefix(dotted(origin.base)).lstrip(".")
        matrix = ("experiments", point.sweep, MATRIX)
        for key, setting in reversed(origin.settings_set.items()):
            if _is_within(name, setting):
                where = f"{dotted((*matrix, key))}{name.removeprefix(setting)}"
                return f"{file_to_blame(self.layers, (*matrix, key))}: {where} {problem}"
        keys = [key for key, setting in origin.settings_set.items() if _is_within(setting, name)]
        if not keys and not self._is_at_every_point(location, others):
            keys = list(point.values)
        if not keys:
            return f"{file_to_blame(self.layers, written)}: {dotted(written)} {problem}"
        choice = ", ".join(f"{key}: {as_text(point.values[key])}" for key in keys)
        file = file_to_blame(self.layers, (*matrix, keys[0]))
        return f"{file}: {dotted(matrix)} sets {choice}, and then {dotted(written)} {problem}"

    def _is_at_every_point(self, location: Location, faults: Sequence[Location]) -> bool:
        base, failed = self._origins[tuple(location[:2])].base, set(map(tuple, faults))
        copies = (copy for copy, origin in self._origins.items() if origin.base == base)
        return all((*copy, *location[2:]) in failed for copy in copies)

    def expand(self) -> None:
        given = self.values.get("experiments")
        if not isinstance(given, dict):
            return
        self.values["experiments"] = experiments = {}
        for name, settings in given.items():
            if not isinstance(settings, dict) or MATRIX not in settings:
                experiments[name] = settings
                continue
            # All of a matrix's keys may have been removed, or commented out.
            axes, base = self._axes(name, settings[MATRIX]), dict(settings)
            del base[MATRIX]
            if not axes:
                experiments[name] = base
                continue
            self._make_room(name, axes, base)
            for point in _points(name, axes):
                label = point_name(name, point.values)
                if label in given or label in experiments:
                    raise self._fault(name, f"makes {label}, which is there already. Rename one.")
                experiments[label] = self._experiment(label, point, base)

    def _axes(self, sweep: str, matrix: Any) -> dict[str, list[Any]]:
        if not re.fullmatch(NAME_PATTERN, sweep):
            fix = "Use up to 80 letters, digits, _ and -."
            raise LonghaulError(self.message(("experiments", sweep), f"is no name. {fix}"))
        if not isinstance(matrix, dict):
            raise self._fault(sweep, "must give settings their values, as in train.lr: [0.1, 0.3].")
        if len(matrix) > limits.MOST_MATRIX_KEYS:
            problem = f"has {len(matrix):,} keys. Keep it to {limits.MOST_MATRIX_KEYS}."
            raise self._fault(sweep, problem)
        for key, values in matrix.items():
            if not KEY_PATTERN.fullmatch(key) or _parts(key)[0] == MATRIX:
                raise self._fault(sweep, "is no setting's name. Write it as in train.lr.", key)
            if len(_parts(key)) > limits.MOST_LEVELS:
                raise self._fault(sweep, f"{limits.TOO_DEEP}.", key)
            if _parts(key)[:2] == [DATASET, SABATH]:
                fix = f"Make a dataset of each manifest, and list those as {DATASET}."
                raise self._fault(sweep, f"cannot vary. {fix}", key)
            if not isinstance(values, list) or not values:
                raise self._fault(sweep, "must be a list of values, as in [0.1, 0.3].", key)
            seen = set()
            for value in values:
                if (name := point_name("", {key: value})) in seen:
                    raise self._fault(sweep, f"has {as_text(value)} twice. Remove one.", key)
                seen.add(name)
        return matrix

    def _make_room(self, sweep: str, axes: dict[str, list[Any]], base: dict[str, Any]) -> None:
        """For all its points, before any is made."""
        count = math.prod(map(len, axes.values()))
        self._point_count += count
        if self._point_count > limits.MOST_POINTS:
            problem = f"has {count:,} points. Keep all sweeps together to {limits.MOST_POINTS:,}."
            raise self._fault(sweep, problem)
        chosen = sum(limits.size_of(values) * count // len(values) for values in axes.values())
        self.grow(count * limits.size_of(base) + chosen, ("experiments", sweep, MATRIX))

    def _experiment(self, name: str, point: Point, base: dict[str, Any]) -> dict[str, Any]:
        of_data = [key for key in point.values if key.startswith(f"{DATASET}.")]
        own = [key for key in point.values if key not in of_data]
        settings = self._copy(name, point, ("experiments", point.sweep), base, own)
        datasets, given = self.values.get("datasets"), settings.get(DATASET)
        names = [str(each) for each in (given if isinstance(given, list) else [given])]
        known = datasets.keys() & names if isinstance(datasets, dict) else ()
        # A dataset that is missing, or listed twice, is reported later by validation.
        if of_data and len(known) == len(names):
            naming = {k: v for k, v in point.values.items() if k in of_data or k == DATASET}
            stems = [f"{point.sweep}-{each}" for each in names] if names[1:] else [point.sweep]
            copies = [point_name(stem, naming) for stem in stems[: len(names)]]
            for dataset, copy in zip(names, copies, strict=True):
                self._copy_dataset(copy, point, dataset, of_data)
            settings[DATASET] = copies if isinstance(given, list) else copies[0]
        return settings | {MATRIX: point.as_read()}

    def _copy_dataset(self, name: str, point: Point, original: str, keys: list[str]) -> None:
        """Points with the same dataset settings share one copy."""
        if ("datasets", name) in self._origins:
            return
        datasets = self.values["datasets"]
        if name in datasets:
            problem = f"makes the dataset {name}, which is there already. Rename one."
            raise self._fault(point.sweep, problem)
        self.grow(limits.size_of(datasets[original]), ("experiments", point.sweep, MATRIX))
        datasets[name] = self._copy(name, point, ("datasets", original), datasets[original], keys)

    def _copy(
        self, name: str, point: Point, base: tuple[str, str], settings: Any, keys: list[str]
    ) -> dict[str, Any]:
        settings, settings_set = overlay(settings, {}, base), {}
        for key in sorted(keys, key=lambda key: _application_order(key, point.values[key])):
            parts = _parts(key)[1:] if base[0] == "datasets" else _parts(key)
            try:
                change, setting = _change(settings, parts, point.values[key])
            except _NoSuchItem as fault:
                raise self._fault(point.sweep, str(fault), key) from None
            settings, settings_set[key] = overlay(settings, change, base), setting.lstrip(".")
        self._origins[base[0], name] = _Origin(point, base, settings_set)
        return dict(settings)

    def _fault(self, sweep: str, problem: str, *key: str) -> LonghaulError:
        return LonghaulError(self.message(("experiments", sweep, MATRIX, *key), problem))


def _points(sweep: str, axes: dict[str, list[Any]]) -> Iterator[Point]:
    for values in itertools.product(*axes.values()):
        yield Point(sweep=sweep, values=dict(zip(axes, values, strict=True)))


def _parts(key: str) -> list[str]:
    return re.findall(r"\[\d+\]|[^.\[]+", key)


def _application_order(key: str, value: Any) -> tuple[Any, ...]:
    """Sort key: set a group and its kind before its members, which would otherwise be dropped.

    List items are removed last, highest index first, so that indices refer to the list as written.
    """
    if value is None:
        return True, key[-1] != "]", [-int(n) for n in re.findall(r"\[(\d+)", key)]
    return False, len(_parts(key)), _parts(key)[-1] not in ("name", "by")


def _change(old: Any, parts: list[str], value: Any) -> tuple[Any, str]:
    """The overlay on `old` that sets the value at `parts`, and that setting's dotted name."""
    if not parts:
        return value, ""
    if not isinstance(old, list) and not parts[0].startswith("["):
        change, setting = _change(
            old.get(parts[0]) if isinstance(old, dict) else None, parts[1:], value
        )
        return {parts[0]: change}, f".{parts[0]}{setting}"
    items = old if isinstance(old, list) else []
    index = _index(items, parts[0])
    item = items[index]
    is_step = not parts[0].startswith("[") and not (isinstance(item, dict) and "name" in item)
    rest = parts if is_step and (parts[1:] or value is not None) else parts[1:]
    if rest and isinstance(item, str):
        item = {item: {}}
    change, setting = _change(item, rest, value)
    new = [] if change is None else [overlay(item, change) if rest else change]
    return [*items[:index], *new, *items[index + 1 :]], f"[{index}]{setting}"


def _index(items: list[Any], part: str) -> int:
    if part.startswith("["):
        if (index := int(part[1:-1])) >= len(items):
            raise _NoSuchItem(f"names item {part} of a list of {len(items)}. The first is [0].")
        return index
    names = [
        str(item.get("name") or next(iter(item), "")) if isinstance(item, dict) else str(item)
        for item in items
    ]
    if names.count(part) > 1:
        raise _NoSuchItem(f"names {part}, which its list has twice. Write [{names.index(part)}].")
    if part not in names:
        raise _NoSuchItem(f"names {part}, which is not in that list. {suggestion(part, names)}")
    return names.index(part)


def _is_within(name: str, group: str) -> bool:
    return not group or name == group or name.startswith((f"{group}.", f"{group}["))
