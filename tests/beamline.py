"""A scan, saved as beamlines save one. The conversions here are written out from the standards."""

import h5py
import numpy as np

from longhaul.config.dataset import DatasetSettings
from longhaul.formats.members import Files, members_of, single_member
from longhaul.plan.hdf5_links import linked_from
from longhaul.prepare.samples import Samples
from longhaul.store.digests import cached_digest
from longhaul.store.listings import list_folder

ENERGY_J, DISTANCE_M, DETECTOR_PIXEL_M = 8000 * 1.602176634e-19, 2.0, 75e-6
WAVELENGTH_M = 6.62607015e-34 * 299_792_458 / ENERGY_J
DETECTOR = "entry_1/instrument_1/detector_1"
TRANSLATION = "entry_1/sample_1/geometry_1/translation"

FRAMES = np.random.default_rng(0).integers(1, 999, (12, 8, 8)).astype(np.uint16)
POSITIONS = np.random.default_rng(1).integers(-160, 160, (12, 2)) / 8


def pixel_m(side):
    return WAVELENGTH_M * DISTANCE_M / (side * DETECTOR_PIXEL_M)


def translation(positions, side=8):
    """Rows run along -y and columns along -x; and the sample moves against the beam."""
    beam_x, beam_y = -positions[:, 1] * pixel_m(side), -positions[:, 0] * pixel_m(side)
    return -np.stack([beam_x, beam_y, 0 * beam_x], axis=1)


def write_hdf5(path, items):
    """An item is a value, a link, a layout or (value, attributes); None leaves it out."""
    with h5py.File(path, "w") as file:
        for name, item in items.items():
            value, attributes = item if isinstance(item, tuple) else (item, {})
            if isinstance(value, h5py.VirtualLayout):
                file.create_virtual_dataset(name, value, fillvalue=7)
            elif isinstance(value, dict):
                file.create_dataset(name, **value)
            elif value is not None:
                file[name] = value
            if attributes:
                (file.require_group(name) if value is None else file[name]).attrs.update(attributes)
    return path


def cxi(frames=FRAMES, positions=POSITIONS, side=8):
    return {
        "cxi_version": 160,
        f"{DETECTOR}/data": frames,
        f"{DETECTOR}/distance": DISTANCE_M,
        f"{DETECTOR}/x_pixel_size": DETECTOR_PIXEL_M,
        f"{DETECTOR}/y_pixel_size": DETECTOR_PIXEL_M,
        "entry_1/instrument_1/source_1/energy": ENERGY_J,
        TRANSLATION: translation(positions, side),
        "entry_1/data_1/data": h5py.SoftLink(f"/{DETECTOR}/data"),
        "entry_1/data_1/translation": h5py.SoftLink(f"/{TRANSLATION}"),
    }


def nexus(frames=FRAMES):
    """Its groups are known only by their classes, and its x motor runs backwards."""
    x, y, _ = translation(POSITIONS).T
    classes = {
        "scan7": "NXentry",
        "scan7/id99": "NXinstrument",
        "scan7/id99/eiger": "NXdetector",
        "scan7/id99/ring": "NXsource",
        "scan7/id99/dcm": "NXmonochromator",
        "scan7/star": "NXsample",
        "scan7/star/stage": "NXtransformations",
    }
    return {name: (None, {"NX_class": np.bytes_(kind)}) for name, kind in classes.items()} | {
        "scan7/id99/eiger/data": frames,
        "scan7/id99/eiger/distance": (DISTANCE_M * 1e3, {"units": "mm"}),
        "scan7/id99/eiger/x_pixel_size": (75.0, {"units": "µm"}),
        "scan7/id99/eiger/y_pixel_size": ([75.0], {"units": np.bytes_("microns")}),
        "scan7/id99/ring/energy": (6.0, {"units": "GeV"}),
        "scan7/id99/dcm/energy": (8.0, {"units": "keV"}),
        "scan7/star/stage/x": (-x * 1e6, {"units": "um", "vector": [-1, 0, 0]}),
        "scan7/star/stage/y": (y * 1e3, {"units": "mm", "vector": [0, 1, 0]}),
    }


def files_at(path):
    """A local file or folder, as the file `scan`."""
    memory = path.parent / ".digests"
    if path.is_dir():
        return Files("d", {"scan": members_of(list_folder(path, memory))})
    sha256 = cached_digest(path, memory)
    return Files(
        "d", {"scan": single_member(path, sha256, linked_from(path, sha256, memory).files)}
    )


def samples_at(path, frames=None, positions=None, **settings):
    fields = {"frames": {"file": "scan"} | (frames or {})}
    fields["positions"] = {"file": "scan"} | (positions or {})
    dataset = DatasetSettings(files={"scan": {"path": str(path)}}, fields=fields, **settings)
    return Samples(dataset.scaled_fields, files_at(path))


def assert_is_the_scan(samples, frames=FRAMES, positions=POSITIONS):
    found = [samples.read(start, min(start + 5, samples.count)) for start in range(0, 12, 5)]
    for name, expected in (("frames", frames), ("positions", positions)):
        values = np.concatenate([batch[name] for batch in found])
        np.testing.assert_array_equal(values, expected, strict=True)


def write_matlab_73(path, variables):
    """As MATLAB does: with the axes reversed, a struct as a group, and a text before the HDF5."""

    def add(group, name, value):
        if isinstance(value, dict):
            group.create_group(name).attrs["MATLAB_class"] = np.bytes_("struct")
            for field, each in value.items():
                add(group[name], field, each)
            return
        stored = np.atleast_2d(value).T
        kind = {"float64": "double", "float32": "single", "bool": "logical"}
        kind = kind.get(stored.real.dtype.name, stored.dtype.name)
        if stored.dtype.kind == "c":
            stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
        stored = stored.astype(np.uint8) if kind == "logical" else stored
        group.create_dataset(name, data=stored, compression="gzip")
        group[name].attrs["MATLAB_class"] = np.bytes_(kind)

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add(file, name, value)
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
