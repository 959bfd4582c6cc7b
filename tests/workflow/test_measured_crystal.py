"""The example on the real rocking curve, with a network of half the side."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import yaml
from scipy import ndimage

from longhaul.cli import inspect
from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.lattice import Lattice
from longhaul.prepare.geometry import Geometry
from tests.planned import Planned
from tests.project import REPOSITORY
from tests.server import Server

NAME = "measured_crystal"
EXAMPLE = REPOSITORY / "config" / "examples" / f"{NAME}.yaml"
SCAN, INFER = f"datasets.{NAME}.files.scan", f"experiments.{NAME}.infer"


@pytest.fixture(scope="module")
def frames(tmp_path_factory, real_data):
    folder = tmp_path_factory.mktemp("frames")
    with tarfile.open(real_data / "bragg" / "Staff20-1a_S0054.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "Staff20-1a_S0054"


@pytest.fixture(scope="module")
def volume(frames):
    return np.stack([tifffile.imread(path) for path in sorted(frames.iterdir())])


@pytest.fixture(scope="module")
def example(tmp_path_factory, real_data, frames):
    """After a run from its own addresses, on loopback; and the metrics of that run."""
    config = yaml.safe_load(EXAMPLE.read_text())
    training, experiment = config["datasets"][f"{NAME}_training"], config["experiments"][NAME]
    training["files"]["crystals"]["simulate"] |= {"count": 16, "size": 16}
    training |= {
        "prepare": [{"upsample": {"size": 32}}],
        "split": {"by": "random", "test": 0.2, "val": 0},
    }
    experiment["model"] |= {"size": 32, "width": 2}
    experiment["train"]["epochs"] = 1
    experiment["infer"]["refine"] |= {"cycles": 4, "average": 2, "starts": 3}
    with Server() as server:
        for path in frames.iterdir():
            server.serve(f"AD34idcTIM2_example/{frames.name}/{path.name}", path.read_bytes())
        for path in (real_data / "bragg").glob("*.tif"):
            server.serve(path.name, path.read_bytes())
        for file in config["datasets"][NAME]["files"].values():
            file["url"] = server.url(file["url"].partition("/example_data/")[2])
        planned = Planned(tmp_path_factory.mktemp("example"), config)
        planned.run("infer", NAME)
    results = shutil.copytree(planned.folder / "results" / NAME / NAME, planned.folder / "first")
    return planned, results


def test_the_measured_crystal_is_refined_and_given_in_metres(example):
    _, results = example
    metrics = json.loads((results / "metrics.json").read_text())
    assert metrics["refined"]["chi2"] < 0.025 < metrics["chi2"]
    assert metrics["difference"] < 0.2
    assert (metrics["blank_frames"], metrics["missing_pixels"] / 201) == (0, 297)
    crystal = metrics["crystal"]
    assert crystal["binning"] == [2, 1, 1]
    # Gold's {111} planes lie 0.2355 nm apart.
    assert crystal["lattice_spacing_m"] == pytest.approx(0.2355e-9, rel=0.01)
    assert crystal["diameter_m"] == pytest.approx(320e-9, rel=0.1)
    with h5py.File(results / "predictions.h5") as file:
        strain, voxel_m = file["refined/strain"][0], file["refined/voxel_m"][0]
    assert np.nanstd(strain) == pytest.approx(crystal["strain_rms"], rel=1e-4)
    assert np.linalg.norm(voxel_m, axis=1) == pytest.approx(crystal["voxel_size_m"])
    assert (results / "crystal.vts").is_file()


def test_the_geometry_puts_the_four_streaks_at_the_angles_of_golds_facets(volume):
    """Only the right directions of the rocking and of the detector's axes do."""
    stated = yaml.safe_load(EXAMPLE.read_text())["datasets"][NAME]["geometry"]
    lattice = Lattice.of(Geometry(**stated), np.ones(3), (1, 1, 1))
    coarse = ndimage.gaussian_filter(volume[::2, ::2, ::2].astype("f4"), 1)
    offsets = np.moveaxis(np.indices(coarse.shape), 0, -1) - np.array([98, 127, 128]) / 2
    shell = np.abs(np.linalg.norm(offsets, axis=-1) - 40) < 1
    rays, counts, streaks = offsets[shell] / 40, coarse[shell], []
    for _ in range(4):
        streaks.append(rays[counts.argmax()])
        counts[np.abs(rays @ streaks[-1]) > 0.95] = 0
    normals = np.array([*(streaks @ np.linalg.inv(lattice.voxel_m).T), lattice.bragg_per_m])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    angles = np.degrees(np.arccos(np.abs(normals @ normals.T)[np.triu_indices(5, 1)]))
    # One of them lies along the Bragg vector.
    assert np.sort(angles) == pytest.approx([0] + [70.5] * 9, abs=5)


def test_a_folder_of_the_frames_gives_the_same_sample_as_their_addresses(example, frames):
    planned, _ = example
    first = planned.samples(NAME, place=NAME).read([0])
    again = planned.samples(NAME, {f"{SCAN}.path": str(frames)}, place=NAME).read([0])
    for name in ("magnitude", "valid"):
        np.testing.assert_array_equal(again[name], first[name])


def test_frames_out_of_order_fail_and_leave_a_picture_until_the_limit_is_raised(example, volume):
    planned, _ = example
    shuffled = np.random.default_rng(0).permutation(volume[70:130, 96:160, 96:160])
    tifffile.imwrite(planned.folder / "pages.tif", shuffled)
    over = {f"{SCAN}.path": str(planned.folder / "pages.tif"), f"datasets.{NAME}.prepare": None}
    over[f"{INFER}.refine.starts"] = 1
    with pytest.raises(LonghaulError, match=f"out of order.*raise {INFER}.max_misfit") as error:
        planned.run("infer", NAME, over)
    picture = Path(re.search(r"Look at (\S+rejected.png)", str(error.value))[1])
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in picture.parent.iterdir() if path.is_file()] == ["rejected.png"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
        ran = planned.run("infer", NAME, over | {f"{INFER}.max_misfit": 1})
    assert {receipt.stage for receipt in ran} == {"infer"}


def test_a_range_of_addresses_takes_no_checksum(example):
    with pytest.raises(LonghaulError, match="names a range of files, which takes no"):
        example[0].run("download", NAME, {f"{SCAN}.sha256": "a" * 64})


def test_inspect_takes_the_folder_for_one_volume(frames):
    text = "\n".join(inspect._lines(frames))
    (dataset,) = yaml.safe_load(text[text.index("datasets:") :])["datasets"].values()
    assert (list(dataset["fields"]), dataset["prepare"]) == (["intensity"], ["centre"])
    assert "That gives 1 sample: intensity of 201×256×256." in text
