"""From a detector's counts to a crystal in metres."""

import base64
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import ndimage

from longhaul.config.dataset import DatasetSettings
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files, single_member
from longhaul.models.autophasenn.binning import binned, interpolate_gaps
from longhaul.models.autophasenn.calibrated import Calibrated
from longhaul.models.autophasenn.centring import Centre
from longhaul.models.autophasenn.crystals import crystal as simulated
from longhaul.models.autophasenn.flat_field import FlatField
from longhaul.models.autophasenn.lattice import Lattice
from longhaul.models.autophasenn.network import build
from longhaul.models.autophasenn.recipes import magnitude_of
from longhaul.models.autophasenn.refinement import best_of_starts, random_start
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings, Refinement
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.step import Context, chain
from tests import volumes
from tests.crystals import aligned_errors, batch_of, refine

BEAMLINE = {"energy_kev": 9, "distance_m": 0.5, "detector_pixel_m": 55e-6}
BEAMLINE |= {"delta_deg": 32, "gamma_deg": 13, "rocking_step_deg": 0.005}
SIDES_NM = np.array([300, 220, 260])
# The displacement is a sum over x, y and z: these multiples, in nm, of the square and of the cube
# of the place, which runs from -1 to 1.
SQUARES, CUBES = np.array([[0.05, -0.03, 0.03], [0.06, 0.05, -0.06]])


def turned(vectors, axis, degrees):
    """By the right hand, about x (0) or y (1)."""
    a, b, angle = (axis + 1) % 3, (axis + 2) % 3, np.radians(degrees)
    found = vectors.copy()
    found[..., a] = vectors[..., a] * np.cos(angle) - vectors[..., b] * np.sin(angle)
    found[..., b] = vectors[..., a] * np.sin(angle) + vectors[..., b] * np.cos(angle)
    return found


def rocking_curve(shape, stated):
    """A strained brick's counts, summed ray by ray with no FFT; and its Bragg vector, per nm."""
    frame, row, column = (np.indices(shape).T - np.array(shape) // 2).T
    rays = np.zeros((*shape, 3))
    rays[..., 2] = stated["distance_m"] / stated["detector_pixel_m"]
    for name, index in zip(stated.get("detector_axes", ("-y", "x")), (row, column), strict=True):
        rays[..., "xy".index(name[-1])] = -index if "-" in name else index
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    rays = turned(turned(rays, 0, -stated["gamma_deg"]), 1, stated["delta_deg"])
    q = (rays - [0, 0, 1]) * 2 * np.pi * stated["energy_kev"] / 1.23984198
    axis = "xy".index(stated.get("rocking_axis", "y"))
    q = turned(q, axis, -frame * stated["rocking_step_deg"])
    bragg, wave, place = q[tuple(n // 2 for n in shape)], 1, np.linspace(-0.99, 0.99, 100)
    for n, side in enumerate(SIDES_NM):
        phase = np.linalg.norm(bragg) * (SQUARES[n] * place**2 + CUBES[n] * place**3)
        offsets = q[..., n] - bragg[n]
        table = np.linspace(offsets.min(), offsets.max(), 2000)
        sums = np.exp(-1j * (np.outer(table, place * side / 2) + phase)).mean(axis=1)
        wave = wave * np.interp(offsets, table, sums)
    return np.random.default_rng(0).poisson(1e6 * np.abs(wave) ** 2), bragg


def brick(places_nm, bragg):
    """Its support, and its displacement in nm and strain along the Bragg vector."""
    place = places_nm / (SIDES_NM / 2)
    slopes = (2 * SQUARES * place + 3 * CUBES * place**2) / (SIDES_NM / 2)
    displacement = (SQUARES * place**2 + CUBES * place**3).sum(axis=-1)
    return np.abs(place).max(axis=-1), displacement, slopes @ bragg / np.linalg.norm(bragg)


def prepared(counts, *steps, files=None):
    batch = chain(steps, Context(Files("d", files or {}), {}))({"intensity": counts[None]})
    return {name: values[0] for name, values in batch.items()}


def without_a_plane(values, places):
    basis = np.column_stack([np.ones(len(values)), places])
    return values - basis @ np.linalg.lstsq(basis, values)[0]


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"delta_deg": -8, "gamma_deg": 33, "rocking_step_deg": -0.005}
        | {"rocking_axis": "x", "detector_axes": ("x", "y")},
    ],
)
def test_a_rocking_curve_gives_the_size_displacement_and_strain_of_its_crystal(other):
    counts, bragg = rocking_curve((120, 64, 70), BEAMLINE | other)
    counts[:, 37], counts[55] = -1, 0
    box = prepared(counts, Centre(size=48, about="middle"))
    assert box["binning"][0] > 1
    magnitude = box["magnitude"]
    lattice = Lattice.of(Geometry(**BEAMLINE | other), box["binning"], magnitude.shape)
    # Refinement has tests of its own. Here it starts near the brick, and χ² tells if that is right.
    depth, displacement, _ = brick(lattice.coordinates_m((24,) * 3) * 1e9, bragg)
    start = (depth < 1) * np.exp(-0.7j * displacement * np.linalg.norm(bragg))
    crystal, history = refine(
        start.astype("c8"), magnitude, Refinement(cycles=3, average=3), box["valid"]
    )
    assert history[-1] < 0.005
    assert lattice.bragg_per_m == pytest.approx(bragg * 1e9)
    fits = []
    for each in (crystal, np.flip(crystal).conj()):
        found = Calibrated(each, lattice)
        places = lattice.coordinates_m(each.shape) * 1e9
        places -= np.average(places.reshape(-1, 3), 0, np.abs(each).ravel())
        depth, displacement, strain = brick(places, bragg)
        assert found.inside[depth < 0.9].all()
        assert not found.inside[depth > 1.2].any()
        core = depth < 0.75
        ours, true = (
            without_a_plane(values[core], places[core])
            for values in (found.arrays["displacement_m"] * 1e9, displacement)
        )
        wrong_strain = (found.arrays["strain"] - strain)[core].std() / strain[core].std()
        fits.append(((ours - true).std() / true.std(), wrong_strain))
    assert np.less(min(fits), (0.25, 0.25)).all(), fits
    assert max(fits)[0] > 1
    diameter_nm = np.cbrt(6 / np.pi * SIDES_NM.prod())
    assert found.metrics["diameter_m"] * 1e9 == pytest.approx(diameter_nm, rel=0.05)


@pytest.fixture(scope="module")
def wrapped():
    """The brick with three times its displacement, on a grid of its own."""
    lattice = Lattice.of(Geometry(**BEAMLINE), np.array([3, 2, 2]), (64,) * 3)
    places = lattice.coordinates_m((44,) * 3) * 1e9
    depth, displacement, strain = brick(places, lattice.bragg_per_m)
    phase = -3e-9 * displacement * np.linalg.norm(lattice.bragg_per_m)
    assert np.ptp(phase[depth < 1]) > 4 * np.pi
    return lattice, (depth < 1) * np.exp(1j * phase), 3e-9 * displacement, 3 * strain


@pytest.mark.parametrize("ramp", [(0, 0, 0), (2.5, -1, 3)])
def test_the_phase_is_unwrapped_and_neither_its_level_nor_its_ramp_counts(wrapped, ramp):
    lattice, crystal, displacement, strain = wrapped
    inside, turn = crystal != 0, 3 + np.tensordot(ramp, np.indices(crystal.shape), 1)
    found, found_strain = lattice.deformation(crystal * np.exp(1j * turn))
    assert np.array_equal(np.isfinite(found), inside)
    assert (
        np.abs(without_a_plane((found - displacement)[inside], np.argwhere(inside))).max() < 1e-15
    )
    assert np.allclose(found, lattice.deformation(crystal)[0], 0, 1e-15, equal_nan=True)
    core = ndimage.binary_erosion(inside)
    assert (found_strain - strain)[core].std() < 0.01 * strain[core].std()


def test_the_twin_has_the_opposite_displacement_and_the_same_strain(wrapped):
    lattice, crystal, *_ = wrapped
    displacement, strain = lattice.deformation(crystal)
    twins = [np.flip(each) for each in lattice.deformation(np.flip(crystal).conj())]
    np.testing.assert_allclose(twins[0], -displacement, atol=1e-15)
    np.testing.assert_allclose(twins[1], strain, atol=1e-8)


@pytest.mark.parametrize("step_deg", [0.005, -0.005])
def test_the_file_for_paraview_has_each_value_at_its_place(tmp_path, wrapped, step_deg):
    geometry = Geometry(**BEAMLINE | {"rocking_step_deg": step_deg})
    lattice, crystal = Lattice.of(geometry, np.ones(3), (64,) * 3), wrapped[1][10:, 12:, 14:]
    Calibrated(crystal, lattice).write(tmp_path / "a.vts", lambda: None)
    root = ElementTree.parse(tmp_path / "a.vts")
    assert root.find("StructuredGrid").get("WholeExtent") == "0 29 0 31 0 33"
    arrays = {
        each.get("Name"): np.frombuffer(base64.b64decode(each.text)[8:], "<f4")
        for each in root.iter("DataArray")
    }
    points, inside = arrays["Points"].reshape(-1, 3), arrays["support"] > 0
    assert np.linalg.det(points[[1, 30, 30 * 32]] - points[0]) > 0
    indices = (points * 1e-9 @ np.linalg.inv(lattice.voxel_m)).round().astype(int)
    indices += (17, 16, 15)
    expected = lattice.deformation(crystal)[0][tuple(indices.T)]
    assert np.array_equal(inside, np.isfinite(expected))
    np.testing.assert_allclose(arrays["displacement_nm"][inside], 1e9 * expected[inside], 1e-6)
    assert all(np.isfinite(values).all() for values in arrays.values())


@pytest.fixture(scope="module")
def counts():
    """Of `volumes.crystal(0, 16)`, with its peak at (18, 16, 21)."""
    magnitude = volumes.noisy(volumes.diffraction(0, 16), 32, 0)[0]
    mean = np.pad(magnitude**2 * 5e4 / magnitude.max() ** 2, [(2, 0), (0, 3), (5, 1)])
    return np.random.default_rng(0).poisson(mean + 0.2)


@pytest.mark.parametrize(
    ("dtype", "place", "value"),
    [
        ("i4", np.s_[:, 17:19], -1),
        ("u4", np.s_[:, :, 22:24], 2**32 - 1),
        ("u4", np.s_[18, 16, 20], 2**32 - 2),
        ("f4", np.s_[:, 3:6], 2**32 - 1),
        ("u2", np.s_[18, 16, 21], 2**16 - 1),
        ("i4", np.s_[17:20, 15:18, 20:23], 60_000),
        ("f4", np.s_[:, 15, 20], np.nan),
        ("f8", np.s_[4, 15, 20], np.inf),
        ("i4", np.s_[5, 9, 9], 900_000),
        ("u2", np.s_[:, 14], 0),
        ("u2", np.s_[19], 0),
    ],
)
def test_what_was_not_measured_is_counted_and_moves_nothing_else(counts, dtype, place, value):
    spoilt, bad = counts.astype(dtype), np.zeros(counts.shape, bool)
    spoilt[place], bad[place] = value, True
    box = prepared(spoilt, Centre(size=32, bin=1))
    blank = bad.all(axis=(1, 2))
    assert (box["blank_frames"], box["missing_pixels"]) == (blank.sum(), bad[~blank].sum())
    expected = np.pad(np.where(bad, np.nan, np.sqrt(counts)), 2, constant_values=np.nan)
    found = np.where(box["valid"], box["magnitude"], np.nan)
    # With part of the peak missing, its place is known to a voxel.
    assert any(
        np.allclose(found, volumes.cropped(expected, (32,) * 3, centre), equal_nan=True)
        for centre in np.add(np.argwhere(np.ones((3, 3, 3))), (19, 17, 22))
    )


def test_missing_voxels_have_no_part_in_refinement(counts):
    box = prepared(counts, Centre(size=32, bin=1))
    magnitude, valid = box["magnitude"], np.ones((32,) * 3, bool)
    valid[:, 17:19] = False
    start, settings = random_start(magnitude, np.random.default_rng(1)), Refinement(cycles=2)
    whole, _ = refine(start, magnitude, Refinement(cycles=4, average=3))
    found, history = refine(whole, magnitude * valid, settings, valid)
    same, same_history = refine(whole, np.where(valid, magnitude, np.float32(1e3)), settings, valid)
    assert np.array_equal(found, same)
    assert np.array_equal(history, same_history)
    zeros, _ = refine(whole, magnitude * valid, settings)
    ours, theirs = (aligned_errors(each, whole)["object_error"] for each in (found, zeros))
    assert ours < 0.05 < theirs / 3


def test_further_starts_find_a_strained_crystal_on_which_the_first_stagnates():
    z, y, x = np.indices((16,) * 3) - 7.5
    truth = simulated(16, (0.55, 0.55), 1, np.random.default_rng(3))
    truth *= np.exp(0.15j * (z**2 + y**2 / 2 + y * x))
    magnitude, settings = magnitude_of(truth, (32,) * 3), Refinement()
    first, history = refine(random_start(magnitude, np.random.default_rng(0)), magnitude, settings)
    (best,), _, difference = best_of_starts(
        batch_of(first), history[-1], batch_of(magnitude), settings, None
    )
    before, after = (aligned_errors(x, truth)["object_error"] for x in (first, best.numpy()))
    assert max(after, difference) < 0.05 < before / 4


def test_missing_voxels_have_no_part_in_the_loss(counts, monkeypatch):
    settings = AutoPhaseNNSettings(name="autophasenn", size=32, width=1, scale="energy")
    network = build(settings, {"valid": (32,) * 3})
    assert network.fields == ("magnitude", "valid")
    crystal = torch.from_numpy(volumes.crystal(0, 16)[None]).to(torch.complex64)
    monkeypatch.setattr(network, "forward", lambda _: (crystal.abs(), crystal.angle()))
    magnitude = network.physics(crystal.abs(), crystal.angle())
    valid = magnitude < magnitude.max() / 2
    assert network.loss({"magnitude": magnitude * valid, "valid": valid}) < 1e-6
    assert network.loss({"magnitude": magnitude * valid}) > 0.01


@given(st.tuples(*[st.integers(4, 14)] * 3), st.tuples(*[st.integers(1, 4)] * 3), st.data())
def test_a_bin_is_the_sum_of_its_block_or_else_missing(shape, factors, data):
    peak = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    volume = np.random.default_rng(0).random(shape, "f4")
    volume[volume < 0.1] = np.nan
    box, padded = binned(volume, peak, factors, (5, 4, 6)), np.pad(volume, 20, constant_values=-1)
    for index in np.ndindex(box.shape):
        first = (
            20 + np.array(peak) - np.array(factors) // 2 + np.subtract(index, (2, 2, 3)) * factors
        )
        block = padded[tuple(map(slice, first, first + factors))]
        known = block[block >= 0]
        expected = known.mean() * block.size if known.size >= 0.75 * block.size else np.nan
        assert box[index] == pytest.approx(expected, rel=1e-5, nan_ok=True)


@given(st.integers(0, 99))
def test_gaps_in_a_slope_are_bridged_exactly(seed):
    random = np.random.default_rng(seed)
    slope = np.tensordot(random.random(3), np.indices((6, 7, 8)), 1).astype("f4")
    holed = slope.copy()
    holed[1:-1][random.random((4, 7, 8)) < 0.6] = np.nan
    np.testing.assert_allclose(interpolate_gaps(holed), slope, atol=1e-5)


@pytest.mark.parametrize("fringes", [(3, 3, 3), (8, 4, 11)])
def test_each_axis_is_binned_to_between_two_and_six_voxels_a_fringe(fringes):
    ball = np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0) < 4.5
    mean = np.abs(np.fft.fftshift(np.fft.fftn(ball, np.multiply(fringes, 9), (0, 1, 2)))) ** 2
    found = prepared(np.random.default_rng(0).poisson(mean), Centre(size=32))["binning"]
    assert all(2.5 <= each < 6 for each in np.divide(fringes, found))


def flat_fielded(folder, counts, corner=None, **images):
    files = {}
    for name, image in images.items():
        np.save(folder / name, image)
        files[name] = single_member(folder / f"{name}.npy", "", {})
    step = FlatField(corner=corner, **{name: {"file": name} for name in images})
    return prepared(counts, step, files=files)["intensity"]


@pytest.mark.parametrize(("offset", "mark"), [(0, 100), (0, 1), (200, 900)])
def test_the_dark_and_white_fields_are_undone_where_the_frames_lie(tmp_path, counts, offset, mark):
    random, under = np.random.default_rng(0), np.s_[3:38, 7:45]
    white = 900 * random.uniform(0.6, 1.4, (50, 50))
    dark = offset + random.integers(0, 9, (50, 50)) * bool(offset)
    raw = counts * white[under] / np.median(white[under]) + dark[under]
    dark[10, 20], white[30, 30] = mark, 0
    expected = counts.astype(float)
    expected[:, 7, 13] = expected[:, 27, 23] = np.nan
    found = flat_fielded(tmp_path, raw, (3, 7), dark=dark, white=white)
    np.testing.assert_allclose(found, expected, 2e-3, 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dark": np.zeros((50, 50))}, "Say where on the detector the frames start"),
        ({"dark": np.zeros((50, 50)), "corner": (20, 0)}, "Check the file, and `corner`"),
        ({"white": np.ones((2, 35, 38))}, "Save one image"),
        ({"white": np.zeros((35, 38))}, "dark and white are not swapped"),
    ],
)
def test_a_field_that_does_not_suit_the_frames_is_refused(tmp_path, counts, settings, message):
    with pytest.raises(LonghaulError, match=message):
        flat_fielded(tmp_path, counts, **settings)


@pytest.mark.parametrize(
    ("geometry", "steps", "message"),
    [
        ({"gamma_deg": None}, [], "lacks gamma_deg"),
        ({"rocking_step_deg": 0}, [], "does not move the Bragg peak"),
        ({"delta_deg": 0}, [], "does not move the Bragg peak"),
        ({"detector_axes": ["y", "-y"]}, [], "two parallel"),
        ({}, [{"bin": {"field": "intensity", "factor": 2}}], "make its voxel sizes wrong"),
    ],
)
def test_a_geometry_that_would_give_wrong_voxels_is_refused(geometry, steps, message):
    with pytest.raises(ValidationError, match=message):
        DatasetSettings(files={"f": {"path": "f"}}, geometry=BEAMLINE | geometry, prepare=steps)
