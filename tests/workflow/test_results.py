import csv
import hashlib
import os
import pty
import shutil
import subprocess
import termios
from contextlib import suppress

import h5py
import numpy as np
import pytest
import tifffile
import torch

from longhaul.trained import load_model
from tests import scans
from tests.project import SNAKEMAKE, Project


def test_results_hold_what_the_contract_names(unbroken):
    folder = unbroken.results / "star"
    rows = list(csv.DictReader((folder / "history.csv").read_text().splitlines()))
    assert list(rows[0]) == ["epoch", "train_loss", "val_loss", "samples", "seconds", "lr"]
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert int(rows[0]["samples"]) == unbroken.receipts("shard")[0]["facts"]["splits"]["train"]
    best = min(rows, key=lambda row: float(row["val_loss"]))
    assert torch.load(folder / "model.pt", weights_only=True)["epoch"] == int(best["epoch"])
    assert unbroken.result("star/reconstruction.png").startswith(b"\x89PNG")

    metrics = unbroken.metrics("star")
    with h5py.File(folder / "predictions.h5") as file:
        region = file["stitched/held_out"][:]
        ours, theirs = (file[f"{group}/phase"][:][region] for group in ("stitched", "reference"))
        assert file["phase"].shape == (192, 8, 8)
    assert metrics["phase_correlation"] == pytest.approx(np.corrcoef(ours, theirs)[0, 1], abs=1e-5)
    assert metrics["phase_mse"] == pytest.approx(np.mean((ours - theirs) ** 2), rel=1e-4)
    assert metrics["amplitude_mse"] > 0
    assert metrics["warnings"] == []


def test_a_receipt_lists_each_output_and_each_input_by_digest(unbroken):
    receipts = {receipt["key"]: receipt for receipt in unbroken.receipts()}
    assert len(receipts) == 9
    for key, receipt in receipts.items():
        folder = unbroken.store / receipt["stage"] / f"{receipt['name']}-{key[:16]}"
        for name, output in receipt["outputs"].items():
            data = (folder / name).read_bytes()
            assert output == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        assert all(source["key"] in receipts for source in receipt["inputs"].values())
    assert {"device", "threads", "host", "seconds"} <= set(unbroken.receipts("train")[0]["run"])


def test_no_held_out_frame_shapes_the_weights_or_chooses_among_them(fresh, unbroken):
    arrays = scans.members()
    rows = arrays["scan"][:, 0]
    arrays["data"][rows >= rows.min() + 0.6 * np.ptp(rows)] //= 3
    (fresh.folder / "other.npz").write_bytes(scans.npz(arrays))
    fresh.run(
        "train_star", over={"datasets.star.files.scan": {"path": "other.npz", "sha256": None}}
    )
    ours, theirs = (load_model(each.results / "star/model.pt") for each in (fresh, unbroken))
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
    assert (ours.epoch, ours.origin.probes) == (theirs.epoch, theirs.origin.probes)
    assert fresh.receipts("prepare")[0]["outputs"] != unbroken.receipts("prepare")[0]["outputs"]


def test_tomorrows_scan_needs_only_its_file(finished):
    arrays = scans.members(seed=1, grid=(6, 9), photons=5e5)
    del arrays["probe"]
    (finished.folder / "tomorrow.npz").write_bytes(scans.npz(arrays))
    over = {
        "datasets.tomorrow.files.any_name.path": "tomorrow.npz",
        "experiments.star.infer.datasets": ["tomorrow"],
    }
    run = finished.run("infer_star", over=over)
    assert run.stages == ["decompress", "infer", "prepare"]
    assert finished.metrics("star/tomorrow")["flux_ratio"] == pytest.approx(0.5, rel=0.15)
    assert "phase_mse" not in finished.metrics("star/tomorrow")
    with h5py.File(finished.results / "star" / "tomorrow" / "predictions.h5") as file:
        alone = load_model(finished.results / "star" / "model.pt").predict(arrays["data"])
        np.testing.assert_allclose(file["phase"], alone[1], atol=1e-5)
    assert finished.metrics("star/tomorrow")["warnings"] == []

    # Its predictions outlast its file and its place in the config, but not their model.
    (finished.folder / "tomorrow.npz").unlink()
    assert finished.run("infer_star", over=over).did_nothing
    assert finished.run("infer_star").did_nothing
    finished.run("train_star", over={"experiments.star.train.seed": 1})
    assert not (finished.results / "star" / "tomorrow").exists()


def test_one_bad_scan_keeps_no_other_from_being_shown(finished):
    shifted, large = scans.members(seed=1), scans.members(grid=(3, 3), frame_px=64)
    shifted["data"] = np.fft.fftshift(shifted["data"], axes=(1, 2))
    over = {"experiments.star.infer.datasets": ["shifted", "large"]}
    for name, arrays in {"shifted": shifted, "large": large}.items():
        (finished.folder / name).write_bytes(scans.npz(arrays))
        over[f"datasets.{name}.files.scan.path"] = name
    error = finished.attempt("infer_star", "--keep-going", over=over).error
    assert "datasets.large gives frames of 32×32, but the model" in error
    assert "its mean frame is unlike" in finished.metrics("star/shifted")["warnings"][0]


def test_geometry_retrains_nothing_and_reaches_the_images_and_warnings(finished, config):
    (finished.folder / "second.npz").write_bytes(scans.npz(scans.members(seed=1)))
    geometry = {"energy_kev": 12.39842, "distance_m": 2.0, "detector_pixel_m": 1e-4}
    second = {"files": {"scan": {"path": "second.npz"}}, "geometry": {"distance_m": 4.0}}
    over = {
        "datasets.star.geometry": geometry,
        "datasets.second": config["datasets"]["star"] | second,
        "experiments.star.infer.datasets": ["second"],
    }
    shutil.rmtree(finished.store / "train")
    run = finished.run(over=over)
    assert "its weights serve" in run.output
    assert "epoch 1" not in run.output
    assert "distance_m is 4, and was 2 in training" in run.output
    assert finished.metrics("star/second")["phase_correlation"] is not None
    for place, pixel_um in (("star", 0.0625), ("star/second", 0.125)):
        with tifffile.TiffFile(finished.results / place / "phase.tif") as tiff:
            assert tiff.imagej_metadata["unit"] == "um"
            assert tiff.pages[0].resolution[0] == pytest.approx(1 / pixel_um, rel=1e-5)
    assert "<h3>star on second</h3>" in finished.result("report.html").decode()
    assert finished.run("all", "report", over=over).did_nothing


def test_a_terminal_gets_a_bar_and_the_log_plain_lines(finished):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [SNAKEMAKE, "train_star", "--config", "experiments={star: {train: {seed: 7}}}"]
    process = subprocess.Popen(command, cwd=finished.folder, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(4096):
            screen += piece
    assert process.wait() == 0
    assert b"\rtrain star:" in screen
    logs = [path.read_bytes() for path in finished.store.glob("train/*/log.txt")]
    assert len(logs) == 2
    assert all(b"epoch 3 of 3" in log and b"\r" not in log for log in logs)


def test_a_dry_run_writes_no_store_uses_no_network_and_imports_nothing_heavy(
    config, tmp_path, server
):
    project, asked = Project.create(tmp_path, config), len(server.requests)
    run = project.run("-n", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "train" in run.stages
    assert len(server.requests) == asked
    assert not project.store.exists()
    assert not project.results.exists()
    imported = {line.rpartition("|")[2].strip() for line in run.output.splitlines()}
    assert "longhaul.plan.targets" in imported
    assert not imported & {"torch", "h5py", "scipy", "matplotlib"}
