"""`longhaul watch` and `stitcher` end with the image that inference makes of the measured star."""

import json
import os
import re
from urllib.parse import urlsplit

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.trained import load_model
from longhaul.watch.command import Watch
from longhaul.watch.settings import ScanSettings
from tests import scans
from tests.browser import browser, find_chromium
from tests.manual.pages import blocks
from tests.planned import Planned
from tests.replay import WRITERS
from tests.undrawn import undrawn  # noqa: F401
from tests.watching import arguments, go, measured_star, replaying, status_at, until, watching

NAME, RATE, BLANK = "siemens_star", 500, [0, 1, 2, 300]
EXPERIMENT = {
    "dataset": "star",
    "model": {"name": "ptychonn"},
    "train": {"epochs": 2, "batch_size": 32, "lr": 2e-3, "schedule": "one_cycle"},
    "infer": {"datasets": ["again"], "refine": False},
}
QUANTITIES = ("amplitude", "phase")


def halved(arrays):
    """The middle of each frame, which is the same scan in pixels of twice the size."""
    low = (..., *np.ix_(*[np.r_[:32, 96:128]] * 2))
    probe = np.fft.ifft2(np.fft.fft2(arrays["probe"])[low])
    return {"data": arrays["data"][low], "scan": arrays["scan"] / 2, "probe": probe}


@pytest.fixture(scope="module")
def star(tmp_path_factory, real_data):
    """A briefly trained model, and its inference on the star with a gap and a closed shutter."""
    folder, arrays = tmp_path_factory.mktemp("star"), halved(measured_star())
    np.savez(folder / "training.npz", **arrays)
    arrays["data"][BLANK] //= 1000
    arrays["data"][:, 20] = 2**16 - 1
    np.savez(folder / "source.npz", **arrays)
    config = scans.miniature({"path": str(folder / "training.npz")})
    config["datasets"]["star"]["prepare"] = scans.steps(count=2000)
    config["datasets"]["again"] = {"files": {"scan": {"path": str(folder / "source.npz")}}}
    config["experiments"] = {NAME: EXPERIMENT}
    star = Planned(folder, config)
    plan = star.plan()
    tasks = plan.experiments[NAME]
    wanted = [tasks.train, tasks.infer("again")]
    star._run(plan, plan.publisher.publish(tasks.results, wanted, wanted))
    star.arrays, star.source = arrays, folder / "source.npz"
    star.model, star.inferred = tasks.results / "model.pt", results_in(tasks.results / "again")
    assert star.inferred["blank_frames"] == len(BLANK)
    return star


def results_in(folder):
    metrics = json.loads((folder / "metrics.json").read_text())
    with h5py.File(folder / "predictions.h5") as file:
        images = {name: file["stitched"][name][:] for name in QUANTITIES}
        counts = {name: metrics[name] for name in ("frames", "blank_frames", "missing_pixels")}
        return images | counts | {"origin_px": tuple(file.attrs["origin_px"])}


def watch_here(star, folder, kind, count=None, mask=None, **config):
    writer, model = WRITERS[kind], load_model(star.model)
    paths = {"frames": folder / writer.SCAN, "positions": folder / writer.POSITIONS}
    scan = ScanSettings.of(model, paths | ({"mask": mask} if mask else {}), config)
    Watch(model, "", scan, count, 60, torch.device("cpu"), 1).run(folder / "out", 0)


def test_a_master_file_with_a_mask_and_other_axes_and_units_ends_as_inference(star, tmp_path):
    frames, mask = star.arrays["data"].copy(), np.zeros((64, 64), bool)
    frames[:, 20], mask[20] = frames[:, 21], True
    np.save(tmp_path / "mask.npy", mask)
    np.savez(tmp_path / "source.npz", data=frames, scan=star.arrays["scan"][:, ::-1] * (8, -8))
    config = {"positions": {"axes": ["-x", "y"], "unit": "nm"}, "geometry": {"pixel_size_m": 8e-9}}
    with replaying("master", tmp_path / "source.npz", tmp_path, RATE) as writer:
        go(writer)
        watch_here(star, tmp_path, "master", mask=tmp_path / "mask.npy", **config)
    np.testing.assert_equal(results_in(tmp_path / "out"), star.inferred)


def test_a_folder_ends_as_inference_and_is_not_imaged_twice(star, tmp_path):
    with replaying("folder", star.source, tmp_path, RATE) as writer:
        go(writer)
        watch_here(star, tmp_path, "folder", 516)
    np.testing.assert_equal(results_in(tmp_path / "out"), star.inferred)
    made = (tmp_path / "out" / "predictions.h5").stat()
    watch_here(star, tmp_path, "folder", 516)
    assert (tmp_path / "out" / "predictions.h5").stat().st_mtime_ns == made.st_mtime_ns


def test_a_folder_with_other_files_is_left_alone(star, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "phase.tif").write_text("mine")
    with pytest.raises(LonghaulError, match="out is not an empty folder"):
        watch_here(star, tmp_path, "swmr")
    assert os.listdir(tmp_path / "out") == ["phase.tif"]


def test_the_page_follows_a_scan_through_a_kill(star, tmp_path):
    def text(name):
        return tab.value(f"document.getElementById('{name}').textContent")

    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium: see .ci/run")
    (folder := tmp_path / "<img src=x onerror=console.log(1)>").mkdir()
    command = [*arguments("swmr", star.model, folder), "--threads", 1]
    with (
        replaying("swmr", star.source, folder, RATE, "--pause-at", 333) as writer,
        browser(tmp_path / "profile") as tab,
    ):
        with watching(*command, "--port", 0) as watch:
            tab.resize(360, 700)
            tab.open(url := watch.url)
            until(lambda: text("state").startswith("Waiting"))
            go(writer)
            until(lambda: text("rate") != "0.0")
            until(lambda: text("frames") == "333" and text("verdict").startswith("Fits"))
            assert text("scan") == str(folder / "scan.h5")
            assert 0 < float(text("fit")) < 0.5
            sizes = tab.value("[...document.images].map(i => [i.naturalHeight, i.naturalWidth])")
            assert sizes == [status_at(url)["size_px"]] * 2
            assert tab.value("document.documentElement.scrollWidth") <= 360
            assert tab.complaints == []
            images = [each for each in tab.requests if ".png" in each]
            assert len(images) == len(set(images))
            assert all(each.startswith(url) for each in tab.requests)
            until((folder / "out" / "work" / "checkpoint.npz").exists)
            watch.kill()
        until(lambda: "not answering" in text("state"))
        with watching(*command, "--port", urlsplit(url).port) as watch:
            until(lambda: text("state").startswith("Stitching"))
            go(writer)
            assert watch.wait() == 0
            assert re.search("Resuming after (256|288|320) frames", watch.stderr.read())
        assert (text("frames"), text("state").startswith("Finished")) == ("516", True)
    np.testing.assert_equal(results_in(folder / "out"), star.inferred)


def test_the_other_side_of_focus_shows_at_once_and_fails(star, tmp_path):
    # Those are the frames of the conjugate probe and object.
    frames = np.roll(star.arrays["data"][:64, ::-1, ::-1], 1, (1, 2))
    stitcher = load_model(star.model).stitcher()
    stitcher.add(frames, star.arrays["scan"][:64])
    assert (fit := stitcher.fit_later()()).misfit > fit.limit
    np.savez(source := tmp_path / "source.npz", data=frames, scan=star.arrays["scan"][:64])
    with replaying("master", source, tmp_path, RATE) as writer:
        go(writer)
        with pytest.raises(LonghaulError, match=r"^scan_master\.h5: .*out/rejected\.png"):
            watch_here(star, tmp_path, "master")
    assert sorted(os.listdir(tmp_path / "out")) == ["rejected.png", "watch.json", "work"]


def test_the_manuals_script_gives_the_image_of_inference(star, monkeypatch):
    monkeypatch.chdir(star.folder)
    pieces = (np.array_split(star.arrays[name], 5) for name in ("data", "scan"))
    exec(blocks("docs/watch.md", "python")[0], names := {"acquisition": zip(*pieces, strict=True)})
    for name in (*QUANTITIES, "origin_px"):
        np.testing.assert_array_equal(getattr(names["image"], name), star.inferred[name])
    assert names["image"].misfit < 0.5


@settings(max_examples=4)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200), st.booleans()), max_size=4))
def test_grouping_previews_and_checkpoints_change_no_bit(star, steps):
    model, frames, positions = load_model(star.model), star.arrays["data"], star.arrays["scan"]
    stitcher, ends = model.stitcher(), np.zeros(2, int)
    for *counts, is_killed in (*steps, (516, 516, False)):
        stops = np.minimum(ends + counts, 516)
        stitcher.add(frames[ends[0] : stops[0]], positions[ends[1] : stops[1]])
        ends, preview = stops, stitcher.preview()
        if is_killed and (saved := stitcher.state())[0]:
            (stitcher := model.stitcher()).restore(saved[1])
            ends = np.full(2, stitcher.count)
    np.testing.assert_array_equal(preview.images["amplitude"], star.inferred["amplitude"])


def test_a_long_dark_start_and_a_glitch_stay_out_of_the_image(star):
    frames, positions = star.arrays["data"][3:203], star.arrays["scan"][3:203].copy()
    clean, spoiled = (load_model(star.model).stitcher() for _ in range(2))
    clean.add(np.delete(frames, 90, 0), np.delete(positions, 90, 0))
    spoiled.add(
        np.random.default_rng(0).poisson(0.01, (300, 64, 64)).astype("u2"), np.zeros((300, 2))
    )
    positions[90] = 4e6
    spoiled.add(frames, positions)
    ours, theirs = (each.preview().images["amplitude"] for each in (spoiled, clean))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    with pytest.raises(LonghaulError, match="position of frame 390, counted from 0, is nowhere"):
        spoiled.image()
    with pytest.raises(LonghaulError, match=r"takes frames of 64×64 .* uint16 of 1×32×64"):
        spoiled.add(frames[0, :32])
