"""Locates a scan's frames, mask, positions and geometry in CXI and NeXus files.

In both standards z is along the beam and y is up, and positions are those of the sample.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import listing
from longhaul.formats.hdf5 import array_at, numbered_stacks
from longhaul.formats.hdf5_tree import Node, opened
from longhaul.formats.spans import Span
from longhaul.formats.units import HC_KEV_M, KEV, METRES

# The mask bits for invalid, saturated, hot, dead, shadowed, bad, missing and noisy pixels. The
# other bits are only informative.
CXI_BAD = 0x69F
# The upper two bytes are only informative.
NEXUS_BAD = 0xFFFF
# The default (x, y) directions of a step down a frame's rows and of a step along its columns.
DEFAULT_BASIS = ((0.0, -1.0), (-1.0, 0.0))
# A value outside these ranges must be in a different unit from the assumed one.
PLAUSIBLE = {"energy_kev": (1e-4, 1e3), "distance_m": (1e-4, 200.0), "pixel_m": (1e-8, 1e-2)}
# A value that is recorded for each frame may vary by this fraction of its mean.
MAX_SPREAD = 0.01

_NUMBER = r"(_[0-9]+)?"
_TRANSLATIONS = ("sample_1/geometry_1/translation", "data_1/translation")
_ENERGIES = ("incident_energy", "incident_beam_energy", "energy")
_WAVELENGTHS = ("incident_wavelength", "wavelength")
# The NeXus name first, then those of older Eiger detectors.
_SATURATIONS = (
    "saturation_value",
    "detectorSpecific/countrate_correction_count_cutoff",
    "detectorSpecific/detectorModule_000/countrate_correction_count_cutoff",
)


@dataclass
class Scan:
    """What a file says about its scan. Arrays are given by their HDF5 paths."""

    frames: str | None = None
    masks: dict[str, int] = field(default_factory=dict)  # path → the bits that mark a pixel as bad
    saturation: float | None = None  # the lowest value that is not a valid count
    translation: str | None = None  # (frames, 3)
    # If there is no translation: the x and y motors' paths, each with its (x, y) direction.
    motors: dict[str, tuple[str, tuple[float, float]]] = field(default_factory=dict)
    basis: tuple[tuple[float, ...], ...] = DEFAULT_BASIS
    unit: str | None = None  # the default unit for lengths that state none
    # `energy_kev`, `distance_m`, `row_pixel_m` and `column_pixel_m`, or why each is unusable.
    values: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def read_scan(span: Span, wanted: str | None, where: str) -> Scan | None:
    """Read a CXI or NeXus scan, or return None. `wanted` is an entry, or an array in one."""
    with opened(span, where) as root:
        path = f"/{wanted.strip('/')}" if wanted else None
        entry = _entry(root, path)
        if entry is None:
            return None
        instruments = _groups([entry], "instrument")
        detectors = _groups([*instruments, entry], "detector")
        named = root.get(path) if path and path != entry.path else None
        is_stack = named and (numbered_stacks(named) or _rank(named) > 2)
        frames = named if is_stack else _frames(entry, detectors, must_choose=named is None)
        is_standard = not is_stack or any(_same(frames, each) for each in _stacks(entry, detectors))
        owners = [each for each in detectors if _same(_get(each, "data"), frames)]
        detector = next(iter(owners or detectors * (len(detectors) == 1)), None)
        is_cxi = root.link("cxi_version") or entry.link("instrument_1") or entry.link("sample_1")
        scan = Scan(frames.path if frames else None, unit="m" if is_cxi else None)
        _find_positions(scan, entry, detector)
        _find_energy(scan, entry, instruments)
        if detector:
            _read_detector(scan, detector, frames)
            scan.masks = _masks(detector) if is_standard else {}
            scan.saturation = _saturation(detector) if is_standard else None
        return scan


def _entry(root: Node, wanted: str | None) -> Node | None:
    entries = _groups([root], "entry")
    if wanted:
        return next((each for each in entries if f"{wanted}/".startswith(f"{each.path}/")), None)
    preferences: list[Callable[[Node], object]] = [
        _is_ptycho,
        lambda each: each.path == f"/{root.text('default')}",
        lambda each: _groups([each], "instrument"),
    ]
    for prefers in preferences:
        entries = list(filter(prefers, entries)) or entries
    if len(entries) > 1:
        names = listing([each.path for each in entries])
        raise LonghaulError(f"{root.file} holds the entries {names}. Say which, with `array`.")
    return entries[0] if entries else None


def _is_ptycho(entry: Node) -> bool:
    found = _get(entry, "definition")
    return bool(found and found.scalar_text == "NXcxi_ptycho")


def _groups(parents: Iterable[Node], kind: str) -> list[Node]:
    """Return the child groups of a kind. NeXus marks it by NX_class, and CXI by the name."""
    return [
        child
        for parent in parents
        for child in parent.children(skip=numbered_stacks(parent))
        if not child.is_array
        and (
            child.text("NX_class") == f"NX{kind}"
            or re.fullmatch(kind + _NUMBER, child.path.rpartition("/")[2])
        )
    ]


def _get(group: Node, path: str) -> Node | None:
    """Like `Node.get`, but returns None for a dangling link. For optional items."""
    try:
        return group.get(path)
    except LonghaulError:
        return None


def _same(one: Node | None, other: Node | None) -> bool:
    if one is None or other is None:
        return False
    # A file reached through two links is opened twice, so also compare the paths.
    return one.item == other.item or (one.span, one.item.name) == (other.span, other.item.name)


def _rank(node: Node) -> int:
    if not node.is_array:
        return 0
    if not node.item.is_virtual:
        return int(node.item.ndim)
    # Asking for a virtual dataset's shape would make HDF5 look for its sources.
    return next((len(each.vspace.shape) for each in node.item.virtual_sources()), 0)


def _signal(
    group: Node, get: Callable[[Node, str], Node | None], *, may_be_single: bool = True
) -> Node | None:
    found = get(group, group.text("signal") or "data") or get(group, "data")
    if found and _rank(found) > 2:
        return found
    if numbered_stacks(group):
        return group
    is_image = found and _rank(found) == 2 and not found.item.is_virtual
    return found if found and is_image and may_be_single and min(found.item.shape) > 3 else None


def _stacks(entry: Node, detectors: list[Node]) -> Iterator[Node | None]:
    return (_signal(group, _get) for group in (*_groups([entry], "data"), *detectors))


def _frames(entry: Node, detectors: list[Node], *, must_choose: bool) -> Node | None:
    """Find the frames. With `must_choose`, a dangling link raises, and is never skipped."""
    data = _groups([entry], "data")
    first = (f"{entry.path}/data_1", f"{entry.path}/{entry.text('default')}")
    candidates = (*([g for g in data if g.path == path] for path in first), data, detectors)
    get = Node.get if must_choose else _get
    # If there is a stack, a 2-D array is a map or a spectrum, not a single frame.
    for may_be_single, groups in product((False, True), candidates):
        found: list[Node] = []
        for stack in (_signal(group, get, may_be_single=may_be_single) for group in groups):
            if stack and not any(_same(stack, each) for each in found):
                found.append(stack)
        if len(found) > 1 and must_choose and not may_be_single:
            names = listing([each.path for each in found])
            raise LonghaulError(f"{entry.file} holds {names}. Say which, with `array`.")
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _masks(detector: Node) -> dict[str, int]:
    names = [name for name in detector.names if re.fullmatch(f"pixel_mask{_NUMBER}", name)]
    if not names and (own := _get(detector, "detectorSpecific")) and own.link("pixel_mask"):
        names = ["detectorSpecific/pixel_mask"]  # Eiger
    masks = dict.fromkeys(names, NEXUS_BAD)
    masks |= {"mask": CXI_BAD} if detector.link("mask") else {}
    return {f"{detector.path}/{name}": bits for name, bits in masks.items()}


def _saturation(detector: Node) -> float | None:
    """Return the lowest invalid count. NeXus calls the limit valid, but clipped pixels equal it."""
    for path in _SATURATIONS:
        try:
            node = _get(detector, path)
            array = array_at(node) if node else None
            is_number = array and math.prod(array.shape) == 1
            value = float(array.read_all().real.item()) if array and is_number else 0.0
        except LonghaulError:
            continue
        # Writers use 0 or -1 for unknown.
        if 0 < value < math.inf:
            return value
    return None


def _find_positions(scan: Scan, entry: Node, detector: Node | None) -> None:
    paths = [f"{entry.path}/{path}" for path in _TRANSLATIONS]
    for path in [*paths, *([f"{detector.path}/translation"] if detector else [])]:
        above, _, name = path.rpartition("/")
        parent = _get(entry, above)
        # Keep a dangling link as the choice, so that reading it reports the error.
        if parent and parent.link(name) and _rank_or(parent, name, 2) > 1:
            scan.translation = path
            return
    samples = _groups([entry], "sample")
    for group in (*_groups(samples, "transformations"), *_groups([entry], "data")):
        if group.link("x") and group.link("y"):
            for name, direction in (("x", (1.0, 0.0)), ("y", (0.0, 1.0))):
                motor = _get(group, name)
                vector = motor.numbers("vector") if motor else np.zeros(0)
                if vector.size == 3 and vector.any():
                    x, y, _ = vector / np.linalg.norm(vector)
                    direction = (float(x), float(y))
                scan.motors[name] = f"{group.path}/{name}", direction
            return


def _rank_or(group: Node, name: str, default: int) -> int:
    return _rank(found) if (found := _get(group, name)) else default


def _find_energy(scan: Scan, entry: Node, instruments: list[Node]) -> None:
    groups = _groups([*instruments, *_groups([entry], "sample")], "beam")
    groups += _groups(instruments, "monochromator")
    # In NeXus, a source's energy is that of the storage ring's electrons, not of the photons.
    groups += _groups(instruments, "source") if scan.unit and not _is_ptycho(entry) else []
    for group in groups:
        for name in _ENERGIES:
            _read_quantity(scan, "energy_kev", group, name, KEV, scan.unit and "j")
        for name in _WAVELENGTHS:
            _read_quantity(
                scan, "energy_kev", group, name, METRES, scan.unit, lambda m: HC_KEV_M / m
            )


def _read_detector(scan: Scan, detector: Node, frames: Node | None) -> None:
    sides = ["y", "x"]
    if frames and frames.text("axes").replace(" ", "").endswith(":x:y"):
        sides, scan.basis = sides[::-1], scan.basis[::-1]
    if vectors := _get(detector, "basis_vectors"):
        basis = _basis(vectors)
        scan.basis = tuple(tuple(step[:2] / np.linalg.norm(step)) for step in basis)
    for number, key in enumerate(("row_pixel_m", "column_pixel_m")):
        _read_quantity(scan, key, detector, f"{sides[number]}_pixel_size", METRES, scan.unit)
        if vectors and key not in scan.values:
            length = np.linalg.norm(basis[number])
            _read_quantity(scan, key, detector, "basis_vectors", METRES, scan.unit, override=length)
    for name in ("distance", "detector_distance"):
        _read_quantity(scan, "distance_m", detector, name, METRES, scan.unit)
    if (along := _corner_z(detector)) is not None:
        _read_quantity(
            scan, "distance_m", detector, "corner_position", METRES, scan.unit, override=along
        )


def _corner_z(detector: Node) -> Any:
    try:
        corner = detector.get("corner_position")
        array = array_at(corner) if corner else None
        return array.read_all()[2] if array and array.shape == (3,) else None
    except LonghaulError:
        return None


def _basis(node: Node) -> NDArray[np.float64]:
    """Return the basis vectors, (2, 3). Some programs save them transposed, or once per frame."""
    values = array_at(node).read_all().astype(np.float64)
    values = values.T if values.shape == (3, 2) else values
    if values.shape[-2:] == (2, 3) and values.size:
        first = values.reshape(-1, 2, 3)[0]
        if np.allclose(values, first, rtol=1e-3, atol=0) and np.cross(*first)[2]:
            return np.asarray(first)
    raise LonghaulError(
        f"{node.file}: {node.path} are not the two steps of one detector that faces the beam. "
        "Correct them."
    )


def _read_quantity(
    scan: Scan,
    key: str,
    group: Node,
    name: str,
    units: dict[str, float],
    assumed: str | None,
    convert: Callable[[float], float] = float,
    override: Any = None,
) -> None:
    """Store the first usable value for `key`, or else the problem, in case the value is needed."""
    if key in scan.values or not group.link(name):
        return
    at = f"{group.path}/{name}"
    try:
        array = array_at(group.get(name) or group)
        values = np.ravel(array.read_all() if override is None else override).real.astype(
            np.float64
        )
    except LonghaulError as error:
        scan.problems.setdefault(key, str(error).partition(". ")[0])
        return
    unit, mean = array.unit or assumed, float(values.mean()) if values.size else 0.0
    low, high = next(limits for kind, limits in PLAUSIBLE.items() if key.endswith(kind))
    if unit not in units:
        problem = f"{at} has the unit {unit}, which is not known" if unit else f"{at} has no unit"
    elif not (mean > 0 and low <= convert(mean * units[unit]) <= high):
        problem = f"{at} is {mean:g}, which cannot be in {'J' if unit == 'j' else unit}"
    elif np.ptp(values) > MAX_SPREAD * mean:
        problem = f"{at} varies from {values.min():g} to {values.max():g}"
    else:
        scan.values[key] = convert(mean * units[unit])
        return
    scan.problems.setdefault(key, problem)
