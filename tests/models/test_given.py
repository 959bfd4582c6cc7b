"""Probes, objects and positions from other programs. Each writer follows that program's rules."""

import subprocess
import sys
from argparse import Namespace

import h5py
import numpy as np
import pytest
import scipy.io

from longhaul.cli import inspect
from longhaul.cli.inspecting.sources import members_at
from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef, Files, single_member
from longhaul.formats.opening import DeferredToJob
from longhaul.formats.scans import read_scan
from longhaul.formats.spans import Span
from longhaul.models.ptychonn.given import object_shape, probe_shape, read_object, read_probe
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.geometry import Geometry, Scale
from longhaul.prepare.positions import position_refs, read_positions
from longhaul.prepare.step import UnfitError
from tests.beamline import DETECTOR, ENERGY_J, cxi, write_hdf5, write_matlab_73

REF = ArrayRef(file="scan")
PIXEL_M, CENTRE_M = 8e-9, np.array([3.3e-7, -1.7e-7])


def noise(*shape):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imaginary).astype(np.complex64)


PROBE, IMAGE = noise(2, 8, 6), noise(21, 30)
CORNERS = np.array([[0, 0], [13, 2], [5, 22], [7, 7]])


def ptychodus_positions(probe, image):
    """The middle of the patch, from the middle of the object."""
    middle = CORNERS + (np.array(probe.shape[-2:]) - 1) / 2
    return CENTRE_M + (middle - (np.array(image.shape[-2:]) - 1) / 2) * PIXEL_M


def ptychodus_items(probe=PROBE, image=IMAGE):
    y, x = ptychodus_positions(probe, image).T
    of_object = {"center_y_m": CENTRE_M[0], "center_x_m": CENTRE_M[1]}
    of_object |= {"pixel_height_m": PIXEL_M, "pixel_width_m": PIXEL_M}
    return {
        "/": (None, {"photon_energy_eV": 8000.0, "detector_object_distance_m": 2.0}),
        "probe": probe,
        "object": (image, of_object),
        "probe_position_indexes": np.arange(len(y)),
        "probe_position_y_m": y,
        "probe_position_x_m": x,
    }


def ptychodus(path, probe, image):
    write_hdf5(path, ptychodus_items(np.stack([probe, 0.1 * probe[::-1]]), image[None]))


def ptychodus_npz(path, probe, image):
    items = ptychodus_items(probe, image)
    items |= items.pop("/")[1] | {f"object_{n}": v for n, v in items["object"][1].items()}
    with path.open("wb") as file:
        np.savez(file, **items | {"object": image[None], "name": "a name"})


def ptychodus_cxi(path, probe, image):
    y, x = ptychodus_positions(probe, image).T
    of_object = ptychodus_items()["object"][1]
    items = {f"entry_1/ptychodus/object_{name}": value for name, value in of_object.items()}
    items["entry_1/sample_1/geometry_1/translation"] = np.stack([x, y, 0 * x], axis=1)
    items["entry_1/instrument_1/source_1/energy"] = ENERGY_J
    write_hdf5(path, items | {"entry_1/image_1/data": probe[None], "entry_1/image_2/data": image})


def pynx(path, probe, image):
    sides = np.array(image.shape)
    y, x = (CENTRE_M + (CORNERS - (sides - probe.shape[1:]) // 2) * PIXEL_M).T
    rows, columns = (
        (centre + (np.arange(n) - n / 2) * PIXEL_M) * 1e6
        for centre, n in zip(CENTRE_M, sides, strict=True)
    )
    layout = h5py.VirtualLayout((1, *image.shape), image.dtype)
    layout[0] = h5py.VirtualSource(".", "/entry_2/result_1/Object-layer00", image.shape)
    items = {
        "entry_1/probe/data": 0 * probe,
        "entry_2/result_1/Object-layer00": image[::-1],
        "entry_2/result_1/row_coords": (rows[::-1], {"units": "µm"}),
        "entry_2/result_1/col_coords": (columns, {"units": "µm"}),
        "entry_2/result_1/x_pixel_size": PIXEL_M,
        "entry_2/result_1/y_pixel_size": PIXEL_M,
        "entry_2/object": h5py.SoftLink("/entry_2/result_1"),
        "entry_2/probe/data": probe[:, ::-1],
        "entry_2/positions/data": np.stack([x, y, 0 * x, 0 * y]),
        "entry_2/instrument_1/source_1/energy": ENERGY_J,
        "entry_last": h5py.SoftLink("/entry_2"),
    }
    with h5py.File(write_hdf5(path, items), "a") as file:
        file.create_virtual_dataset("entry_2/result_1/data", layout)


def files_at(path):
    """With no search for links, which takes a process of its own."""
    return Files("d", {"scan": single_member(path, "", {})})


def positions_in(files, **settings):
    return read_positions(ArrayField(file="scan", **settings), files, None, "positions")


def product_at(tmp_path, change):
    return files_at(write_hdf5(tmp_path / "product.h5", ptychodus_items() | change))


@pytest.mark.parametrize("write", [ptychodus, ptychodus_npz, ptychodus_cxi, pynx])
@pytest.mark.parametrize(("probe", "image"), [(PROBE, IMAGE), (noise(3, 7, 8), noise(22, 31))])
@pytest.mark.slow
def test_a_patch_cut_at_a_position_is_the_one_that_the_program_lit(tmp_path, write, probe, image):
    write(tmp_path / "product", probe, image)
    with members_at(tmp_path / "product") as members:
        # An .npz is unpacked, unless it lies in a folder.
        for files in (Files("d", {"scan": members}), files_at(tmp_path / "product")):
            placed, positions = read_object(REF, files), positions_in(files)
            np.testing.assert_array_equal(read_probe(REF, files), probe, strict=True)
            np.testing.assert_array_equal(placed.values, image, strict=True)
            corners = positions.values - np.array(probe.shape[1:]) // 2 - placed.origin
            np.testing.assert_allclose(corners, CORNERS, atol=1e-6)
            assert probe_shape(REF, files) == probe.shape[1:]
            assert object_shape(REF, files) == image.shape
            assert placed.pixel_size_m == positions.geometry.pixel_size_m == PIXEL_M
            assert positions.geometry.energy_kev == pytest.approx(8)
            read = position_refs(ArrayField(file="scan"), files)
            assert len({files.find(ref).path for ref in read}) == len(files.members["scan"])


def test_the_real_product_gives_its_probe_object_and_positions(real_data, capsys):
    path = real_data / "ptychography" / "metadata_250_truePos.hdf5"
    with members_at(path) as members, h5py.File(path) as file:
        files = Files("d", {"scan": members})
        np.testing.assert_array_equal(read_probe(REF, files), file["probe"][()], strict=True)
        placed, positions = read_object(REF, files), positions_in(files)
        np.testing.assert_array_equal(placed.values, file["object"][0], strict=True)
        np.testing.assert_allclose(positions.values[:, 0] * 8e-9, file["probe_position_y_m"], 1e-6)
        np.testing.assert_allclose(positions.values[:, 1] * 8e-9, file["probe_position_x_m"], 1e-6)
    assert (placed.origin, placed.pixel_size_m) == ((-207.5, -207.5), 8e-9)
    assert positions.geometry == Geometry(pixel_size_m=8e-9, energy_kev=10, distance_m=1)
    inspect.run(Namespace(path=path))
    shown = capsys.readouterr().out
    for text in ("A product of Ptychodus", "2 modes of 256×256", "415×415", "961, over 379.3 rows"):
        assert text in shown
    assert "datasets:" not in shown


def test_positions_follow_their_indexes_and_take_axes_and_a_stated_pixel(tmp_path):
    files = product_at(tmp_path, {"probe_position_indexes": [3, 1, 2, 1]})
    stored = ptychodus_positions(PROBE, IMAGE) / PIXEL_M
    expected = np.array([(stored[1] + stored[3]) / 2, stored[2], stored[0]])
    np.testing.assert_allclose(positions_in(files).values, expected)
    turned = positions_in(files, axes=["x", "-y"]).values
    np.testing.assert_allclose(turned, expected[:, ::-1] * [1, -1])
    scale = Scale(geometry=Geometry(pixel_size_m=2 * PIXEL_M))
    np.testing.assert_allclose(positions_in(files, unit="m", scale=scale).values, expected / 2)
    with pytest.raises(LonghaulError, match="pixel size is not known"):
        positions_in(files, unit="m", scale=Scale(geometry=Geometry(distance_m=3)))


def test_slices_are_multiplied_and_an_array_that_is_named_is_plain(tmp_path):
    slices = noise(2, 21, 30)
    files = files_at(write_hdf5(tmp_path / "a.h5", ptychodus_items(image=slices)))
    np.testing.assert_allclose(read_object(REF, files).values, slices[0] * slices[1], rtol=1e-6)
    with pytest.raises(UnfitError, match=r"is 2×21×30\. Name a single image"):
        read_object(ArrayRef(file="scan", array="object"), files)
    placed = read_object(ArrayRef(file="scan", array="object"), product_at(tmp_path, {}))
    assert (placed.origin, placed.pixel_size_m) == ((0, 0), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"/": (None, {"far_field": False})}, "near-field"),
        ({"object": IMAGE}, "it has no object@pixel_height_m"),
        ({"probe": None}, "it has no probe"),
        ({"probe": PROBE[0, 0]}, r"probe has the shape \(6,\)"),
        ({"probe_position_x_m": [0, 1, np.nan, 2]}, "probe_position_x_m holds NaN"),
        ({"probe_position_indexes": [0, 1]}, "2 indexes, 4 x and 4 y"),
    ],
)
def test_a_product_that_cannot_be_used_says_why(tmp_path, change, message):
    with pytest.raises(LonghaulError, match=f"datasets.d.files.scan is .*{message}"):
        read_probe(REF, product_at(tmp_path, change))


@pytest.mark.parametrize("place", ["source_1/probe", "source_1/illumination", "detector_1/probe"])
def test_any_cxi_file_gives_its_probe_and_its_image_in_real_space(tmp_path, place):
    items = cxi() | {f"entry_1/instrument_1/{place}": PROBE}
    files = files_at(write_hdf5(tmp_path / "a.cxi", items))
    np.testing.assert_array_equal(read_probe(REF, files), PROBE)
    with pytest.raises(UnfitError, match="has no single object"):
        read_object(REF, files)
    for number, (image, space) in enumerate([(PROBE[0], "diffraction"), (IMAGE, "real")], 1):
        items[f"entry_1/image_{number}/data"] = image
        items[f"entry_1/image_{number}/data_space"] = space
    files = files_at(write_hdf5(tmp_path / "b.cxi", items))
    np.testing.assert_array_equal(read_object(REF, files).values, IMAGE)


def save_npy(path, array):
    np.save(path, array)


def save_mat(path, array):
    scipy.io.savemat(path, {"probe": array}, appendmat=False)


@pytest.mark.parametrize(
    ("save", "stored", "modes"),
    [
        (save_npy, PROBE[0].real.astype(float), PROBE[:1].real),
        (save_npy, PROBE[None, None, None], PROBE),
        (save_npy, np.stack([PROBE, 2 * PROBE]), PROBE),
        (save_mat, PROBE[0], PROBE[:1]),
        (save_mat, PROBE, PROBE),
        (save_mat, PROBE.transpose(1, 2, 0), PROBE),
        (
            lambda p, a: write_matlab_73(p, {"p": a}),
            np.stack([PROBE, -PROBE]).transpose(2, 3, 1, 0),
            PROBE,
        ),
    ],
)
def test_a_plain_probe_comes_as_modes(tmp_path, save, stored, modes):
    save(tmp_path / "a.npy", stored)
    files = files_at(tmp_path / "a.npy")
    np.testing.assert_array_equal(read_probe(REF, files), modes.astype(np.complex64), strict=True)
    assert probe_shape(REF, files) == (8, 6)


@pytest.mark.parametrize(
    "stored",
    [
        noise(5),
        noise(40, 4, 4),
        noise(2, 2, 2, 4, 4),
        np.ones((3, 4, 4), int),
        0 * PROBE,
        np.nan * PROBE,
    ],
)
def test_what_is_no_probe_is_refused(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    with pytest.raises(UnfitError, match=r"datasets.d.files.scan is .*\. Name a"):
        read_probe(REF, files_at(tmp_path / "a.npy"))


def test_planning_leaves_hdf5_to_the_job(tmp_path):
    assert probe_shape(REF, Files("d", {})) is object_shape(REF, Files("d", {})) is None
    with pytest.raises(DeferredToJob):
        probe_shape(REF, Files("d", product_at(tmp_path, {}).members, planning=True))
    script = (
        "import sys, longhaul.models.ptychonn.given; assert not {'h5py', 'torch'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


CUTOFF = "detectorSpecific/countrate_correction_count_cutoff"


@pytest.mark.parametrize(
    ("stated", "saturation"),
    [
        ({}, None),
        ({"saturation_value": 4095, CUTOFF: 9}, 4095),
        ({"saturation_value": 0, CUTOFF: [np.uint32(12440)]}, 12440),
        ({"saturation_value": "unknown", CUTOFF: -1}, None),
    ],
)
def test_a_scan_knows_where_its_detector_saturates(tmp_path, stated, saturation):
    path = write_hdf5(tmp_path / "a.cxi", cxi() | {f"{DETECTOR}/{n}": v for n, v in stated.items()})
    assert read_scan(Span(path), None, "a.cxi").saturation == saturation
