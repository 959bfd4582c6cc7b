"""Each fault gives one message, with no traceback, as early as it can be known.

One fault of each kind goes through Snakemake: in the config, in planning, and in a job. The others
take the same way to the user, so they are planned and run in this process.
"""

import hashlib
import shutil

import pytest

from longhaul.errors import LonghaulError
from tests import scans
from tests.maintenance.site import Site
from tests.server import Fault

SCAN = "datasets.star.files.scan"
RESIZED = [*scans.steps(), {"resize": {"size": 20}}]


def error_in_process(project, over):
    site = Site(project.folder)
    site.edit(over, "over.yaml")
    with pytest.raises(LonghaulError) as caught:
        site.make("infer_star", "over.yaml")
    return str(caught.value)


def status_in_process(project, over):
    """`longhaul status` plans as a dry run does."""
    site = Site(project.folder)
    site.edit(over, "over.yaml")
    return site.longhaul("status", "infer_star", "--configfile", "over.yaml").output


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (
            {"experiments.star.train.epoch": 3},
            "over.yaml: experiments.star.train.epoch is not a setting. Did you mean epochs?",
        ),
        ({f"{SCAN}.path": "gone.npz"}, f"{SCAN}: gone.npz does not exist."),
    ],
)
def test_a_dry_run_finds_what_needs_no_data(fresh, over, message):
    assert message in fresh.attempt("-n", "infer_star", over=over).error
    assert not fresh.store.exists()


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (
            {"experiments.star.train.lr": "fast"},
            "over.yaml: experiments.star.train.lr must be a number, not 'fast'.",
        ),
        ({f"{SCAN}.path": "Snakefile"}, f"{SCAN}: Snakefile has the sha256 checksum"),
        ({"datasets.star.split": {"by": "range", "train": [5, 5]}}, "split leaves train empty"),
        ({"datasets.star.prepare": RESIZED}, "ptychonn cannot take frames of 20×20"),
    ],
)
def test_planning_finds_what_needs_no_data(fresh, over, message):
    assert message in status_in_process(fresh, over)
    assert not fresh.store.exists()


def stages_that_ran(project):
    # The frames for the picture's check may have been prepared meanwhile.
    return {receipt["stage"] for receipt in project.receipts() if receipt["name"] != "star.frames"}


def test_a_fault_that_the_data_shows_stops_its_job_and_then_a_dry_run(fresh):
    over, message = {"datasets.star.split.gap_px": 500}, "datasets.star.split leaves test empty"
    assert message in fresh.attempt("infer_star", over=over).error
    assert stages_that_ran(fresh) == {"download", "decompress"}
    assert message in fresh.attempt("-n", "infer_star", over=over).error


@pytest.mark.parametrize(
    ("over", "message"),
    [
        (
            {"datasets.star.fields.frames.member": "dat"},
            "no member dat. It holds data, probe, scan",
        ),
        ({"datasets.star.prepare": scans.steps(size=24)}, "frames of 16×16 with labels of 24×24"),
    ],
)
def test_a_fault_that_the_data_shows_is_found_before_any_reconstruction(fresh, over, message):
    assert message in error_in_process(fresh, over)
    assert stages_that_ran(fresh) == {"download", "decompress"}
    assert message in status_in_process(fresh, over)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (scans.steps(size=40), "step patches: 40×40 is larger than the probe's 32×32"),
        (scans.steps(rows=(0, 0.3)), "leaves val empty: its samples lie outside the rows"),
    ],
)
def test_planning_uses_the_files_that_are_already_unpacked(finished, steps, message):
    assert message in status_in_process(finished, {"datasets.star.prepare": steps})


def test_a_wrong_checksum_names_both_values(fresh, scan_bytes):
    error = error_in_process(fresh, {f"{SCAN}.sha256": "ab" * 32})
    assert all(part in error for part in (SCAN, "ab" * 32, hashlib.sha256(scan_bytes).hexdigest()))
    assert not fresh.receipts()


def test_a_missing_address_is_named(fresh, server):
    error = error_in_process(fresh, {f"{SCAN}.url": server.url("nothing")})
    assert server.url("nothing") in error
    assert "404" in error


def test_a_cut_off_archive_says_so(fresh, server, scan_bytes):
    over = {f"{SCAN}.url": server.serve("cut", scan_bytes[:-999]), f"{SCAN}.sha256": None}
    error = error_in_process(fresh, over)
    assert SCAN in error
    assert "cut off" in error
    assert not fresh.receipts("decompress")


def test_an_unpinned_file_is_held_to_its_first_download(fresh, server, scan_bytes):
    over = {f"{SCAN}.url": server.serve("drifts", scan_bytes), f"{SCAN}.sha256": None}
    site = Site(fresh.folder)
    site.edit(over)
    site.make("download_star")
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
