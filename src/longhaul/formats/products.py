"""Reads reconstructions (probe, object and positions) saved by other ptychography programs.

In longhaul, a scan position is at pixel n // 2 of an n-pixel patch. Each program has its own
convention, which is converted here to the position of the object's pixel [0, 0].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.members import ArrayRef, Files, Member
from longhaul.formats.opening import DeferredToJob, format_of
from longhaul.formats.units import HC_KEV_M, KEV, METRES

if TYPE_CHECKING:
    from longhaul.formats.hdf5_tree import Node

Pair = tuple[float, float]
# Every Ptychodus product has this array, in HDF5 or .npz.
_PTYCHODUS_MARK = "probe_position_x_m"
_SOURCE = "entry_1/instrument_1/source_1"
_DISTANCE = "instrument_1/detector_1/distance"
_CXI_PROBES = (
    f"{_SOURCE}/probe",
    f"{_SOURCE}/illumination",
    "entry_1/instrument_1/detector_1/probe",
)
# With any of these on, cdtools' arrays are not the probe and object of a far-field scan.
_CDTOOLS_OPTIONS = ("near_field", "fourier_probe", "exponentiate_obj")


@dataclass(frozen=True)
class Product:
    """Another program's reconstruction. Pairs are (y, x)."""

    program: str
    probe: Array | None
    object: Array | None
    pixel_m: Pair | None = None
    origin: Pair = (0.0, 0.0)  # the position of the object's pixel [0, 0], in pixels
    positions_m: NDArray[np.float64] | None = None  # (n, 2), in the order of the frames
    has_slices: bool = False  # the object's first axis is slices, not incoherent modes
    is_upside_down: bool = False  # the rows of the probe and object are stored in reverse
    values: dict[str, float] = field(default_factory=dict)  # `energy_kev` and `distance_m`


@dataclass(frozen=True)
class _Items:
    """A file's arrays by name. `object@center_x_m` is an attribute; `@name` is one of the root."""

    has: Callable[[str], bool]
    open: Callable[[str], Array]
    read: Callable[[str], NDArray[Any]]
    where: str

    def array(self, name: str, ranks: tuple[int, ...]) -> Array:
        self._require(name)
        if len(shape := (array := self.open(name)).shape) not in ranks or 0 in shape:
            raise self.damaged(f"{name} has the shape {shape}")
        return array

    def numbers(self, name: str, *shape: int) -> NDArray[np.float64]:
        """Read finite values as float64 of `shape` (-1 is any length), or flat by default."""
        self._require(name)
        values = self.read(name)
        values = values if shape else values.ravel()
        fits = not shape or (
            values.ndim == len(shape)
            and all(side in (-1, n) for side, n in zip(shape, values.shape, strict=True))
        )
        if not (fits and values.size) or values.dtype.kind == "c":
            raise self.damaged(f"{name} is {values.dtype} of shape {values.shape}")
        if not np.isfinite(values).all():
            raise self.damaged(f"{name} holds NaN or infinity")
        return values.astype(np.float64)

    def number(self, name: str, default: float | None = None) -> float:
        if default is not None and not self.has(name):
            return default
        return float(self.numbers(name)[0])

    def pixel_m(self, down: float, across: float) -> Pair:
        if not min(down, across) > 0:
            raise self.damaged(f"its pixel is {down:g} m × {across:g} m")
        return float(down), float(across)

    def damaged(self, problem: str) -> LonghaulError:
        return LonghaulError(
            f"{self.where} is not a whole product: {problem}. Save it again, or name each array."
        )

    def _require(self, name: str) -> None:
        if not self.has(name):
            raise self.damaged(f"it has no {name}")


def product_refs(ref: ArrayRef, files: Files) -> list[ArrayRef]:
    """Return the arrays that `ref` needs: itself, or the members of an extracted product .npz."""
    folder, members = f"{ref.member}/" if ref.member else "", files.members.get(ref.file, {})
    if ref.array or folder + _PTYCHODUS_MARK not in members:
        return [ref]
    return [ArrayRef(file=ref.file, member=name) for name in members if name.startswith(folder)]


def open_product(ref: ArrayRef, files: Files, *, any_cxi: bool = True) -> Product | None:
    """Open a product. Return None if `ref` names an array, or the file's layout is unknown.

    Without `any_cxi`, a CXI file counts only if it is in a known program's layout, which includes
    the pixel size.
    """
    if ref.array:
        return None
    where = files.describe(ref)
    if (refs := product_refs(ref, files)) != [ref]:
        named = {str(each.member).rpartition("/")[2]: each for each in refs}
        return _in_npz(named.__contains__, lambda name: files.open(named[name]), where)
    member = files.find(ref)
    kind = format_of(span := member.span(where))
    if kind == "npz":
        return _in_whole_npz(member, where)
    if kind != "HDF5":
        return None
    if files.planning:
        raise DeferredToJob
    from longhaul.formats.hdf5_tree import opened

    with opened(span, where) as root:
        return _in_hdf5(root, any_cxi)


def _in_whole_npz(member: Member, where: str) -> Product | None:
    def has(name: str) -> bool:
        try:
            return bool(member.open(name, where))
        except LonghaulError:
            return False

    return _in_npz(has, lambda name: member.open(name, where), where)


def _in_npz(has: Callable[[str], bool], open: Callable[[str], Array], where: str) -> Product | None:
    items = _Items(has, open, lambda name: open(name).read_all(), where)
    return _ptychodus(items, "", "object_") if has(_PTYCHODUS_MARK) else None


def _in_hdf5(root: "Node", any_cxi: bool) -> Product | None:
    from longhaul.formats.hdf5 import array_at

    def has(name: str) -> bool:
        path, _, attribute = name.partition("@")
        try:
            node = root.get(path)
        except LonghaulError:
            return False
        return bool(node and (not attribute or node.numbers(attribute).size))

    def read(name: str) -> NDArray[Any]:
        path, _, attribute = name.partition("@")
        node = root.get(path) or root
        return node.numbers(attribute) if attribute else array_at(node).read_all()

    items = _Items(has, lambda path: array_at(root.get(path) or root), read, root.file)
    if has(_PTYCHODUS_MARK):
        return _ptychodus(items, "@", "object@")
    if has("entry_1/ptychodus/object_pixel_width_m"):
        return _ptychodus_cxi(items)
    if has("entry_last/object/row_coords"):
        return _pynx(items)
    if has("obj_basis") and has("state_dict/min_translation"):
        return _cdtools(items)
    return _cxi(items, root) if any_cxi and has("entry_1") else None


def _ptychodus(items: _Items, file_prefix: str, object_prefix: str) -> Product:
    """Read a Ptychodus product. The prefixes go before the names of its scalars."""
    if not items.number(f"{file_prefix}far_field", 1):
        raise LonghaulError(f"{items.where} is of a near-field scan. Give a far-field one.")
    y, x = (items.numbers(f"probe_position_{axis}_m") for axis in "yx")
    older_ev = items.number(f"{file_prefix}probe_energy_eV", 0)
    return _ptychodus_product(
        items,
        object_prefix,
        items.array("probe", (2, 3, 4)),
        items.array("object", (2, 3)),
        _positions_by_frame(items, "probe_position_indexes", y, x),
        _positive(
            energy_kev=items.number(f"{file_prefix}photon_energy_eV", older_ev) * KEV["ev"],
            distance_m=items.number(f"{file_prefix}detector_object_distance_m", 0),
        ),
    )


def _ptychodus_cxi(items: _Items) -> Product:
    x, y, _ = items.numbers("entry_1/sample_1/geometry_1/translation", -1, 3).T
    return _ptychodus_product(
        items,
        "entry_1/ptychodus/object_",
        items.array("entry_1/image_1/data", (2, 3, 4)),
        items.array("entry_1/image_2/data", (2, 3)),
        _positions_by_frame(items, "entry_1/ptychodus/probe_position_indexes", y, x),
        _cxi_values(items, "entry_1"),
    )


def _ptychodus_product(
    items: _Items,
    object_prefix: str,
    probe: Array,
    image: Array,
    positions_m: NDArray[np.float64],
    values: dict[str, float],
) -> Product:
    pixel_m = items.pixel_m(
        *(items.number(f"{object_prefix}pixel_{s}_m") for s in ("height", "width"))
    )
    centre = np.divide([items.number(f"{object_prefix}center_{axis}_m") for axis in "yx"], pixel_m)
    # Ptychodus centres n pixels at (n - 1) / 2, which in an even patch is half a pixel before ours.
    sides, patch = np.array(image.shape[-2:]), np.array(probe.shape[-2:])
    origin = _pair(centre - (sides - 1) / 2 + (patch - 1) / 2 - patch // 2)
    return Product(
        "Ptychodus", probe, image, pixel_m, origin, positions_m, has_slices=True, values=values
    )


def _positions_by_frame(
    items: _Items, name: str, y: NDArray[Any], x: NDArray[Any]
) -> NDArray[np.float64]:
    """Return (n, 2) positions in frame order. Like Ptychodus, average those with the same index."""
    indexes = items.numbers(name) if items.has(name) else np.arange(len(y))
    if not len(indexes) == len(y) == len(x):
        raise items.damaged(f"it has {len(indexes):,} indexes, {len(x):,} x and {len(y):,} y")
    _, frame, counts = np.unique(indexes, return_inverse=True, return_counts=True)
    return np.stack([np.bincount(frame, each) / counts for each in (y, x)], axis=1)


def _pynx(items: _Items) -> Product:
    probe, image = (items.array(f"entry_last/{n}/data", (2, 3)) for n in ("probe", "object"))
    pixel_m = items.pixel_m(*(items.number(f"entry_last/object/{a}_pixel_size") for a in "yx"))
    sides, patch = np.array(image.shape[-2:]), np.array(probe.shape[-2:])
    lowest_m = []
    for name in ("entry_last/object/row_coords", "entry_last/object/col_coords"):
        if (unit := items.array(name, (1,)).unit) not in METRES:
            raise items.damaged(f"{name} has no unit of length")
        lowest_m.append(items.numbers(name).min() * METRES[unit])
    centre = np.divide(lowest_m, pixel_m) + sides / 2
    # The patch at the centre of the scan begins at pixel (sides - patch) // 2.
    origin = _pair(centre - (sides - patch) // 2 - patch // 2)
    positions_m = None
    if items.has(name := "entry_last/positions/data"):
        x, y, _, _ = items.numbers(name, 4, -1)
        positions_m = np.stack([y, x], axis=1)
    values = _cxi_values(items, "entry_last")
    return Product(
        "PyNX", probe, image, pixel_m, origin, positions_m, is_upside_down=True, values=values
    )


def _cdtools(items: _Items) -> Product:
    basis = items.numbers("obj_basis", 3, 2)
    pixel_m = items.pixel_m(*np.linalg.norm(basis, axis=0))
    unsupported = [name for name in _CDTOOLS_OPTIONS if items.number(f"state_dict/{name}", 0)]
    if items.number("oversampling", 1) != 1:
        unsupported.append("oversampling")
    if items.has("probe_basis") and not np.allclose(
        items.numbers("probe_basis", 3, 2), basis, rtol=0, atol=1e-4 * min(pixel_m)
    ):
        unsupported.append("probe_fourier_crop")
    if items.has(name := "state_dict/surface_normal") and items.numbers(name, 3)[:2].any():
        unsupported.append("a tilted sample")
    if unsupported:
        raise LonghaulError(f"{items.where} was made with {unsupported[0]}. Give one made without.")
    probe, image = (items.array(name, (2, 3)) for name in ("probe", "obj"))
    across_beam = items.numbers("translations", -1, 3) * (1, 1, 0)
    positions_m = across_beam @ np.linalg.pinv(basis).T * pixel_m
    # In cdtools, a patch starts at its position minus min_translation.
    first = items.numbers("state_dict/min_translation", 2)
    origin = _pair(first - np.array(probe.shape[-2:]) // 2)
    values = _positive(
        energy_kev=HC_KEV_M / (items.number("wavelength", 0) or math.inf),
        distance_m=items.number("state_dict/det_distance", 0),
    )
    return Product("cdtools", probe, image, pixel_m, origin, positions_m, values=values)


def _cxi(items: _Items, root: "Node") -> Product | None:
    """Read a generic CXI file. The standard does not relate the image to the scan positions."""
    entry = root.get("entry_1") or root
    probe = next((items.open(path) for path in _CXI_PROBES if items.has(path)), None)
    images = []
    for group in entry.children():
        if group.path.startswith("/entry_1/image_") and items.has(f"{group.path}/data"):
            array, space = items.open(f"{group.path}/data"), group.get("data_space")
            if space.scalar_text == "real" if space else array.dtype.kind == "c":
                images.append(array)
    image = images[0] if len(images) == 1 else None
    return Product("CXI", probe, image) if probe or image else None


def _cxi_values(items: _Items, entry: str) -> dict[str, float]:
    return _positive(
        energy_kev=items.number(f"{entry}/instrument_1/source_1/energy", 0) * KEV["j"],
        distance_m=items.number(f"{entry}/{_DISTANCE}", 0),
    )


def _positive(**values: float) -> dict[str, float]:
    """Drop values that are not positive: the programs write 0 for unknown."""
    return {name: value for name, value in values.items() if value > 0}


def _pair(values: NDArray[Any]) -> Pair:
    return float(values[0]), float(values[1])
