"""cdtools as an engine, and as the writer of a product."""

import sys

import h5py
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.cdtools_engine import solve
from longhaul.models.ptychonn.given import read_object, read_probe
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.positions import read_positions
from tests.beamline import cxi, files_at, samples_at, write_hdf5

SIZE = (24, 21)


def frames_of(image, canvas, probe, positions):
    rows, columns = np.meshgrid(*map(np.fft.fftfreq, probe.shape[1:]), indexing="ij")
    frames = []
    for window, position in zip(canvas.windows(positions, probe.shape[1:]), positions, strict=True):
        down, across = position - np.floor(position + 0.5)
        ramp = np.exp(-2j * np.pi * (down * rows + across * columns))
        waves = np.fft.fft2(image[window] * np.fft.ifft2(np.fft.fft2(probe) * ramp), norm="ortho")
        frames.append(np.fft.fftshift(np.sum(np.abs(waves) ** 2, axis=0)))
    return np.array(frames, np.float32)


def misfit(frames, counts):
    return np.sum((np.sqrt(frames) - np.sqrt(counts)) ** 2) / counts.sum()


def specimen(shape):
    phase = gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.5)
    return np.exp(0.5j * phase / phase.std())


def lopsided_probe(size):
    y, x = np.indices(size) - np.reshape(size, (2, 1, 1)) // 2
    main = 30 * np.exp(-((y - 1) ** 2) / 30 - x**2 / 18 + 0.06j * y**2 + 0.008j * x**3)
    return np.stack([main, 0.1 * x * main]).astype(np.complex64)


@pytest.fixture(scope="module")
def scan():
    raster = np.indices((8, 8)).reshape(2, -1).T * [3, 2.5] - [40, 7]
    positions = raster + np.random.default_rng(1).uniform(-1, 1, raster.shape)
    canvas, probe = Canvas.around(positions, SIZE), lopsided_probe(SIZE)
    return frames_of(specimen(canvas.shape), canvas, probe, positions), positions, probe


def solved(counts, positions, probe, valid=None, **settings):
    defaults = {"passes": 2, "seed": 0, "refine_positions": False, "between_passes": lambda: None}
    valid = np.ones(counts.shape, bool) if valid is None else valid
    return solve(counts, valid, positions, probe, device="cpu", **defaults | settings)


def test_the_result_explains_the_frames_even_where_pixels_were_missing(scan, capfd):
    counts, positions, probe = scan
    valid = np.random.default_rng(2).random(counts.shape) > 0.1
    valid[5] = False
    calls = []
    image, found, kept = solved(
        np.where(valid, counts, np.float32("nan")),
        positions,
        0.01 * np.abs(probe) ** 0.2 * probe,
        valid,
        passes=40,
        between_passes=lambda: calls.append(1),
    )
    canvas = Canvas.around(positions, SIZE)
    assert (image.shape, image.dtype, found.dtype) == (canvas.shape, np.complex64, np.complex64)
    np.testing.assert_array_equal(kept, positions)
    assert misfit(frames_of(image, canvas, found, kept), counts) < 1e-3
    assert len(calls) == 40
    assert capfd.readouterr() == ("", "")


def test_positions_are_refined_and_stay_on_the_canvas(scan):
    counts, positions, probe = scan
    stated = positions + np.random.default_rng(3).normal(0, 0.7, positions.shape)
    image, found, refined = solved(counts, stated, probe, passes=40, refine_positions=True)
    canvas = Canvas.around(stated, SIZE)
    assert canvas.holds(refined, SIZE).all()
    assert np.std(refined - positions, axis=0).max() < 0.25
    assert misfit(frames_of(image, canvas, found, refined), counts) < 2e-3


def test_a_seed_decides_the_bits(scan):
    first, again, other = (solved(*scan, seed=n, refine_positions=True) for n in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])


def test_without_cdtools_the_error_names_the_extra(scan, monkeypatch):
    monkeypatch.setitem(sys.modules, "cdtools", None)
    with pytest.raises(LonghaulError, match="extra `cdtools`"):
        solved(*scan)


def test_what_cdtools_saves_gives_the_frames_that_it_simulates(tmp_path):
    import torch
    from cdtools.datasets import Ptycho2DDataset
    from cdtools.models import FancyPtycho

    positions = np.random.default_rng(4).uniform(-9, 20, (12, 2))
    measured = write_hdf5(tmp_path / "a.cxi", cxi(np.ones((12, 32, 32), np.float32), positions, 32))
    dataset = Ptycho2DDataset.from_cxi(measured)
    model = FancyPtycho.from_dataset(dataset, n_modes=2, obj_padding=5)
    model.obj.data = torch.tensor(specimen(model.obj.shape), dtype=torch.complex64)
    model.probe.data = torch.tensor(lopsided_probe((32, 32)))
    model.save_to_h5(tmp_path / "result.h5", dataset)
    expected = model(*dataset[:][0]).detach().numpy()

    files, ref = files_at(tmp_path / "result.h5"), ArrayRef(file="scan")
    placed = read_object(ref, files)
    found = read_positions(ArrayField(file="scan"), files, None, "positions").values
    np.testing.assert_allclose(found, samples_at(measured).positions(), atol=1e-3)
    canvas = Canvas((0, 0), placed.values.shape)
    frames = frames_of(placed.values, canvas, read_probe(ref, files), found - placed.origin)
    assert misfit(frames, expected) < 1e-6

    with h5py.File(tmp_path / "result.h5", "a") as file:
        file["state_dict/fourier_probe"][()] = True
    with pytest.raises(LonghaulError, match="was made with fourier_probe"):
        read_probe(ref, files_at(tmp_path / "result.h5"))
