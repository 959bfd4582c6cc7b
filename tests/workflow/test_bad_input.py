"""Each fault gives one message, with no traceback, as early as it can be known."""

import hashlib
import shutil

import pytest
import torch

from tests import scans
from tests.server import Fault

SCAN = "datasets.star.files.scan"
RESIZED = [*scans.steps(), {"resize": {"size": 20}}]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (
            {"experiments.star.train.epoch": 3},
            "over.yaml: experiments.star.train.epoch is not a setting. Did you mean epochs?",
        ),
        (
            {"experiments.star.train.lr": "fast"},
            "over.yaml: experiments.star.train.lr must be a number, not 'fast'.",
        ),
        ({f"{SCAN}.path": "gone.npz"}, f"{SCAN}: gone.npz does not exist."),
        ({f"{SCAN}.path": "Snakefile"}, f"{SCAN}: Snakefile has the sha256 checksum"),
        ({"datasets.star.split": {"by": "range", "train": [5, 5]}}, "split leaves train empty"),
        ({"datasets.star.prepare": RESIZED}, "ptychonn cannot take frames of 20×20"),
    ],
)
def test_a_dry_run_finds_what_needs_no_data(fresh, over, message):
    assert message in fresh.attempt("-n", "infer_star", over=over).error
    assert not fresh.store.exists()


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (
            {"datasets.star.fields.frames.member": "dat"},
            "no member dat. It holds data, probe, scan",
        ),
        ({"datasets.star.split.gap_px": 500}, "datasets.star.split leaves test empty"),
        ({"datasets.star.prepare": scans.steps(size=24)}, "frames of 16×16 with labels of 24×24"),
    ],
)
def test_a_fault_that_the_data_shows_is_found_before_any_reconstruction(fresh, over, message):
    assert message in fresh.attempt("infer_star", over=over).error
    # The frames for the picture's check may have been prepared meanwhile.
    made = {receipt["stage"] for receipt in fresh.receipts() if receipt["name"] != "star.frames"}
    assert made == {"download", "decompress"}
    assert message in fresh.attempt("-n", "infer_star", over=over).error


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (scans.steps(size=40), "step patches: 40×40 is larger than the probe's 32×32"),
        (scans.steps(rows=(0, 0.3)), "leaves val empty: its samples lie outside the rows"),
    ],
)
def test_a_dry_run_uses_the_files_that_are_already_unpacked(finished, steps, message):
    over = {"datasets.star.prepare": steps}
    assert message in finished.attempt("-n", "infer_star", over=over).error


def test_a_wrong_checksum_names_both_values(fresh, scan_bytes):
    error = fresh.attempt("infer_star", over={f"{SCAN}.sha256": "ab" * 32}).error
    assert all(part in error for part in (SCAN, "ab" * 32, hashlib.sha256(scan_bytes).hexdigest()))
    assert not fresh.receipts()


def test_a_missing_address_is_named(fresh, server):
    error = fresh.attempt("infer_star", over={f"{SCAN}.url": server.url("nothing")}).error
    assert server.url("nothing") in error
    assert "404" in error


def test_a_cut_off_archive_says_so(fresh, server, scan_bytes):
    over = {f"{SCAN}.url": server.serve("cut", scan_bytes[:-999]), f"{SCAN}.sha256": None}
    error = fresh.attempt("infer_star", over=over).error
    assert SCAN in error
    assert "cut off" in error
    assert not fresh.receipts("decompress")


def test_an_unpinned_file_is_held_to_its_first_download(fresh, server, scan_bytes):
    over = {f"{SCAN}.url": server.serve("drifts", scan_bytes), f"{SCAN}.sha256": None}
    fresh.run("download_star", over=over)
    shutil.rmtree(fresh.store)
    server.serve("drifts", scan_bytes[::-1])
    assert "its first download" in fresh.attempt("download_star", over=over).error


def test_a_token_reaches_no_file_and_no_output(fresh, server, scan_bytes):
    url = server.serve("private", scan_bytes, Fault(token="s3cret-t0ken"))
    over = {f"{SCAN}.url": url, f"{SCAN}.token_env": "BEAMLINE_TOKEN"}
    outputs = [
        fresh.attempt("download_star", over=over, env={"BEAMLINE_TOKEN": token})
        for token in ("s3cret-wrong", "s3cret-t0ken")
    ]
    assert "401" in outputs[0].error
    assert outputs[1].code == 0
    written = [path.read_bytes() for path in fresh.folder.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in data for data in written + [o.output.encode() for o in outputs])


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_that_was_asked_for_is_never_replaced_by_the_cpu(finished):
    over = {"experiments.star.resources.gpus": 1, "experiments.star.train.seed": 1}
    error = finished.attempt("train_star", over=over).error
    assert "experiments.star.resources.gpus asks for a GPU" in error
