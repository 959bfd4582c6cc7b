import shutil
from argparse import Namespace
from unittest.mock import patch

import numpy as np
import pytest
import scipy.io
import tifffile
import yaml
from h5py import ExternalLink
from PIL import Image

from longhaul import shards
from longhaul.cli import inspect
from longhaul.cli.inspecting import sources
from longhaul.errors import LonghaulError
from tests import scans
from tests.beamline import FRAMES, POSITIONS, cxi, nexus, write_hdf5, write_matlab_73
from tests.planned import Planned
from tests.shards.forging import edit

LAST = np.moveaxis(FRAMES, 0, -1)


@pytest.fixture
def shown(capsys):
    def show(path):
        inspect.run(Namespace(path=path))
        return capsys.readouterr().out

    return show


def linked(path):
    write_hdf5(path.with_name("raw.h5"), {"a": FRAMES})
    write_hdf5(path, cxi(ExternalLink("raw.h5", "/a")))


def images(path):
    path.mkdir()
    for number, frame in enumerate(FRAMES):
        tifffile.imwrite(path / f"scan [a] {number}.tif", frame)
    np.savetxt(path / "where.txt", POSITIONS, header="y x")
    (path / "notes.txt").write_text("Beam lost at noon.")


def archive(path):
    images(path.with_name("images"))
    shutil.make_archive(path.with_suffix(""), "zip", path.parent, "images")


WRITERS = {
    "a.cxi": linked,
    "it's: #1.nxs": lambda path: write_hdf5(path, nexus()),
    "plain.h5": lambda path: write_hdf5(path, {"dp": FRAMES, "g/pos": POSITIONS, "m": FRAMES[0]}),
    "a.npz": lambda path: np.savez(
        path, d=FRAMES, ycoords=POSITIONS[:, 0], xcoords=POSITIONS[:, 1]
    ),
    "5.mat": lambda path: scipy.io.savemat(path, {"p": {"dp": LAST, "pos": POSITIONS}, "s": "a"}),
    "73.mat": lambda path: write_matlab_73(path, {"dp": LAST, "pos": POSITIONS}),
    "folder": images,
    "images.zip": archive,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_the_config_that_is_printed_reads_the_scan(shown, tmp_path, name):
    WRITERS[name](tmp_path / name)
    text = shown(tmp_path / name)
    assert "uint16" in text
    assert "# That gives 12 samples: frames of 8×8, positions of 2." in text
    config = yaml.safe_load(text[text.index("\ndatasets:") :])
    (dataset,) = config["datasets"].values()
    # These frames are no diffraction patterns, so there is nothing to reconstruct.
    assert {"reconstruct": {"rows": [0, 0.75]}} in dataset.pop("prepare")
    project = Planned(tmp_path / "project", config)
    project.run("prepare", *config["datasets"])
    (folder,) = project.store.glob("prepare/*")
    found = shards.Dataset(folder).read(slice(None), ["frames", "positions"])
    np.testing.assert_equal(found, {"frames": FRAMES, "positions": POSITIONS})


def test_a_probe_is_found_and_so_is_a_beam_in_the_corner(shown, tmp_path):
    np.savez(tmp_path / "a.npz", **scans.members())
    config = yaml.safe_load(shown(tmp_path / "a.npz").partition("\n\n")[2])
    shift, reconstruct, _ = config["datasets"]["a"]["prepare"]
    assert shift == "fftshift"
    assert reconstruct["reconstruct"]["probe"] == {"file": "data", "member": "probe"}


def test_images_and_masks_are_paired(shown, tmp_path):
    for kind in ("image", "label"):
        (tmp_path / kind).mkdir()
        for number in (1, 2, 10):
            Image.fromarray(np.eye(5, dtype=np.uint8)).save(tmp_path / kind / f"{number}.png")
    text = shown(tmp_path)
    assert "3 PNG files, image/1.png to image/10.png" in text
    assert "label: {file: data, members: label/*.png}" in text
    assert "3 samples: image of 1×5×5, label of 5×5" in text


def test_a_broken_link_is_shown_among_the_rest_and_names_stay_text(shown, tmp_path):
    items = cxi(ExternalLink("gone.h5", "/a")) | {"\x1b[2Jtitle": "a\nb"}
    text = shown(write_hdf5(tmp_path / "a.cxi", items))
    assert "FAULT" in text
    assert "lies in gone.h5, which is missing" in text
    assert "12×3 float64" in text
    assert "\x1b" not in text


def test_a_name_in_an_error_stays_text(shown, tmp_path):
    shards.write(tmp_path, {"frames": FRAMES})
    edit(tmp_path, lambda document: document["fields"]["frames"].update(dtype="\x1b[2J"))
    with pytest.raises(LonghaulError, match=r"is dense \\x1b\[2J"):
        shown(tmp_path)


def test_a_folder_of_shards_is_summed_up(shown, tmp_path):
    shards.write(tmp_path / "s", {"frames": FRAMES}, shards=3)
    text = shown(tmp_path / "s")
    assert "12 samples in 3 shards" in text
    assert "frames  uint16" in text


def test_tables_and_lists_are_told_apart(shown, tmp_path):
    for content, expected in [
        ("name;x (µm);y (µm)\na;1,5;2\nb;3;4\n", "positions: {file: data, unit: um}"),
        ("image,x,y,width,height,bkg\na,0,0,2,3,0\n", "1 crops of 2×3, from 1 images"),
        ("ImageId,ClassId,EncodedPixels\na.jpg,3,1 2\n", "1 images, with classes [3]"),
        ("# mine\nhttps://example.org/a\nhttps://example.org/b\n", "2 addresses, at example.org"),
    ]:
        (tmp_path / "a.csv").write_text(content)
        assert expected in shown(tmp_path / "a.csv")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_large_archive_is_listed_without_unpacking_it(shown, tmp_path, kind):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in" / "frames", FRAMES)
    path = tmp_path / shutil.make_archive(tmp_path / "a", kind, tmp_path / "in")
    with patch.object(sources, "MAX_PACKED_BYTES", 10):
        assert "frames  12×8×8 uint16" in shown(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a local file or folder"),
        (b"", "is not a NumPy array, nor HDF5"),
        (b"\x89HDF\r\n\x1a\n\0", "damaged or cut-off HDF5"),
        (b"<!DOCTYPE html><html>", "an HTML page"),
    ],
)
def test_what_cannot_be_read_is_one_error(shown, tmp_path, content, message):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(LonghaulError, match=message):
        shown(tmp_path / "a")
