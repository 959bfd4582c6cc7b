"""Converts a scan's positions from their file's convention to (row, column) in object pixels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.columns import read_columns
from longhaul.formats.members import ArrayRef, Files, member_name
from longhaul.formats.opening import DeferredToJob, format_of
from longhaul.formats.products import Product, open_product, product_refs
from longhaul.formats.units import HC_KEV_M, METRES, PIXELS
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.geometry import RELATIVE_TOLERANCE, Geometry, Scale
from longhaul.prepare.stacks import Stack, scan_in

if TYPE_CHECKING:
    from longhaul.formats.scans import Scan

# The column index for each name that `axes` may use.
COMPONENTS = {"x": 0, "y": 1, "z": 2}
MAX_VALUES = 2**26
# Converted positions are rounded to this, so that the file's unit does not affect the last bits.
RESOLUTION_PX = 2.0**-30


@dataclass(frozen=True)
class Positions:
    values: NDArray[np.float64]  # (…, 2), in pixels
    geometry: Geometry | None = None  # that converted them to pixels


@dataclass(frozen=True)
class _RawPositions:
    """Two coordinate arrays as stored, and the matrix that maps them to rows and columns."""

    series: tuple[NDArray[Any], NDArray[Any]]
    units: tuple[str | None, str | None]  # as the file states them
    matrix: NDArray[np.float64] | None = None
    scan: "Scan | None" = None
    product: Product | None = None


def position_refs(field: ArrayField, files: Files) -> list[ArrayRef]:
    """Returns all the arrays that are read for the field."""
    return _axis_members(field, files) or product_refs(field, files)


def _axis_members(field: ArrayField, files: Files) -> list[ArrayRef]:
    """Returns two references if `axes` names a member for each axis, and otherwise none."""
    names = [member_name(axis.removeprefix("-")) for axis in field.axes or ()]
    if names and field.member is None and all(name in files.members[field.file] for name in names):
        return [ArrayRef(file=field.file, member=name, array=field.array) for name in names]
    return []


def read_positions(field: ArrayField, files: Files, frames: Stack | None, where: str) -> Positions:
    """Reads positions, and converts them to pixels. `where` names the field in errors."""
    found = _find(field, files, where)
    series = found.series
    if series[0].shape != series[1].shape or any(each.dtype.kind == "c" for each in series):
        kinds = " and ".join(f"{each.dtype} {each.shape}" for each in series)
        raise LonghaulError(f"{where} are {kinds}. Name two real numbers for each frame.")
    values = np.stack(series, axis=-1).astype(np.float64)
    if field.axes:
        values *= [-1 if axis.startswith("-") else 1 for axis in field.axes]
    known = [unit for unit in found.units if unit in (*METRES, PIXELS)]
    if field.unit and known and field.unit not in known:
        raise LonghaulError(
            f"{where}.unit is {field.unit}, but the file says {known[0]}. Correct one of them."
        )
    units = [_unit(field, stated, found.scan, where) for stated in found.units]
    if PIXELS in units and units != [PIXELS, PIXELS]:
        raise LonghaulError(f"{where} have a unit on only one axis. State it, as `unit`.")
    values *= [METRES.get(unit, 1) for unit in units]
    if found.matrix is not None:
        values = values @ found.matrix.T
    if PIXELS in units:
        return Positions(values)
    scans = [scan for scan in (found.scan, frames and frames.scan) if scan]
    pixel_m, geometry = _pixel_m(field, scans, found.product, frames, units[0], where)
    return Positions(np.round(values / pixel_m / RESOLUTION_PX) * RESOLUTION_PX + 0.0, geometry)


def _find(field: ArrayField, files: Files, where: str) -> _RawPositions:
    if refs := _axis_members(field, files):
        return _pair(*map(files.open, refs))
    names = [axis.removeprefix("-") for axis in field.axes or ()]
    if found := _from_product(field, files, [name.lower() for name in names or "yx"]):
        return found
    member, label = files.find(field), files.describe(field)

    def named(name: str | None) -> Array:
        return member.open(name, label, planning=files.planning)

    if format_of(span := member.span(label)) == "text":
        if files.planning:
            raise DeferredToJob
        table = read_columns(span, label)
        table.require_order_of_frames()
        return _pair(*map(table.column, map(table.place, names) if names else table.axes()))
    are_components = all(name.lower() in COMPONENTS or name.isdecimal() for name in names)
    scan = scan_in(member, field.array or (None if are_components else names[0]), label, files)
    is_entry = "/" not in (field.array or "").strip("/")
    if scan and are_components and is_entry and not scan.translation:
        return _from_motors(scan, named, names, label)
    path = scan.translation if scan and is_entry else field.array
    is_translation = scan and path and f"/{path.strip('/')}" == scan.translation
    if not are_components or (names and path is None and _has_both(named, names)):
        return _pair(*map(named, names), scan=scan)
    values, unit = _table_of(named(path), field.sample_axes, where)
    columns = [int(n) - 1 if n.isdecimal() else COMPONENTS[n.lower()] for n in names or "12"]
    width = values.shape[-1] if values.ndim > 1 else 0
    if not all(0 <= n < width for n in columns) or not (names or is_translation or width == 2):
        raise LonghaulError(
            f"{where} has the shape {values.shape}. Save one (row, column) pair for each frame, "
            "on the last axis; or say where they are, as in `axes: [2, 1]`."
        )
    matrix = -np.array(scan.basis) if scan and is_translation and not names else None
    series = values[..., columns[0]], values[..., columns[1]]
    return _RawPositions(series, (unit, unit), matrix, scan)


def _from_product(field: ArrayField, files: Files, names: list[str]) -> _RawPositions | None:
    product = open_product(field, files, any_cxi=False) if set(names) == {"x", "y"} else None
    if product is None or product.positions_m is None:
        return None
    first, second = (product.positions_m[:, "yx".index(name)] for name in names)
    return _RawPositions((first, second), ("m", "m"), product=product)


def _from_motors(
    scan: "Scan", named: Callable[[str], Array], names: list[str], label: str
) -> _RawPositions:
    if not scan.motors or not {name.lower() for name in names} <= scan.motors.keys():
        raise LonghaulError(
            f"{label} has no positions where CXI and NeXus put them. Name them with `array`, or "
            "two motors with `axes`. `longhaul inspect` lists what it holds."
        )
    paths, directions = zip(*(scan.motors[name.lower()] for name in names or "xy"), strict=True)
    # Relative to the sample, the beam moves opposite to the stage.
    matrix = None if names else -np.array(scan.basis) @ np.transpose(directions)
    return _pair(*map(named, paths), matrix=matrix, scan=scan)


def _has_both(named: Callable[[str], Array], names: list[str]) -> bool:
    try:
        return all(named(name) for name in names)
    except LonghaulError:
        return False


def _pair(*arrays: Array, matrix: Any = None, scan: "Scan | None" = None) -> _RawPositions:
    first, second = (np.atleast_1d(array.read_all().squeeze()) for array in arrays)
    return _RawPositions((first, second), (arrays[0].unit, arrays[1].unit), matrix, scan)


def _table_of(array: Array, sample_axes: int | None, where: str) -> tuple[NDArray[Any], str | None]:
    """Returns the values, with coordinates moved to the last axis if needed, and their unit."""
    shape = array.shape
    if math.prod(shape) > MAX_VALUES:
        raise LonghaulError(f"{where} has the shape {shape}. Name the positions, not the frames.")
    is_first = len(shape) > 1 and shape[0] in (2, 3) and shape[-1] not in (2, 3)
    if (sample_axes or 0) < 0 or (is_first and sample_axes is None):
        array = array.with_last_axes_first(len(shape) - 1)
    return array.read_all(), array.unit


def _unit(field: ArrayField, stated: str | None, scan: "Scan | None", where: str) -> str:
    if stated in (*METRES, PIXELS):
        return stated
    if stated and not field.unit:
        raise LonghaulError(f"{where} have the unit {stated}, which is not a length. Set `unit`.")
    unit = field.unit or (scan and scan.unit)
    if not unit and scan and scan.motors:
        raise LonghaulError(f"{where} have no unit in the file. State it, as `unit`.")
    return unit or PIXELS


def _pixel_m(
    field: ArrayField,
    scans: list["Scan"],
    product: Product | None,
    frames: Stack | None,
    unit: str,
    where: str,
) -> tuple[tuple[float, float], Geometry]:
    """Returns the object's pixel size (down, across), and the geometry that was used.

    It is λ·z / (n·p) for a frame of n pixels of size p.
    """
    scale = field.scale or Scale()
    stated = scale.geometry or Geometry()
    sides = [f"{axis}_pixel_m" for axis in ("row", "column")]
    needed = ("energy_kev", "distance_m", *sides)
    in_file = {name: value for scan in scans for name, value in scan.values.items()}
    in_file |= product.values if product else {}
    # The config overrides the file only if `unit` is set. Otherwise it fills in missing values.
    if not field.unit and (in_file.keys() >= set(needed) or (product and product.pixel_m)):
        stated = Geometry()
    in_config = stated.stated
    in_config |= dict.fromkeys(sides, stated.detector_pixel_m) if stated.detector_pixel_m else {}
    known = in_file | in_config if field.unit else in_config | in_file
    missing = [name for name in needed if name not in known]
    if stated.pixel_size_m:
        down = across = stated.pixel_size_m
    elif product and product.pixel_m and _agrees(stated, product):
        down, across = product.pixel_m
    elif missing or not frames or len(frames.array.shape) < 2:
        faults = {
            scan.problems[name] for scan in scans for name in missing if name in scan.problems
        }
        keys = dict.fromkeys("detector_pixel_m" if name in sides else name for name in missing)
        raise LonghaulError(
            f"{where} are in {unit}, but "
            + (
                "the object's pixel size is not known"
                if field.unit or stated.stated
                else "the file does not give the object's pixel size"
            )
            + "".join(f": {fault}" for fault in sorted(faults)[:1])
            + (
                ". State"
                if field.unit or stated.stated
                else f". Add `unit: {unit}` to the field, and state"
            )
            + " the dataset's geometry.pixel_size_m"
            + (f", or its {' and '.join(keys)}." if keys and frames else ".")
        )
    else:
        wavelength_times_distance = HC_KEV_M / known["energy_kev"] * known["distance_m"]
        down, across = (
            wavelength_times_distance
            / (max(scale.field_of_view(side, axis), 1) * known[sides[axis]])
            for axis, side in enumerate(frames.array.shape[-2:])
        )
    is_square = math.isclose(down, across, rel_tol=RELATIVE_TOLERANCE)
    used = Geometry(
        pixel_size_m=down if is_square else None,
        energy_kev=known.get("energy_kev"),
        distance_m=known.get("distance_m"),
        detector_pixel_m=known.get(sides[0]) if is_square else None,
    )
    return (down, across), used


def _agrees(stated: Geometry, product: Product) -> bool:
    """A product's pixel size follows from its geometry, so it is valid only if that agrees."""
    return not stated.detector_pixel_m and all(
        math.isclose(value, product.values.get(name, value), rel_tol=RELATIVE_TOLERANCE)
        for name, value in stated.stated.items()
    )
