"""Files that version 4 of the prepare stage misread get new keys, and others keep theirs."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile

from tests.pictures import deep_png, grey, save
from tests.planned import Planned

GREY, BANDS = grey(0), grey(1, (4, 12, 20))
KEPT, RAISED = 4, 5


def version(folder, file, **fields):
    fields = {name: {"file": "f"} | each for name, each in fields.items()}
    config = {"datasets": {"d": {"files": {"f": file}, "fields": fields}}}
    return Planned(folder / "project", config).plan().datasets["d"].prepare.version


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("a.png", lambda path: save(path, np.dstack(BANDS)), KEPT),
        ("a.jpg", lambda path: save(path, GREY), KEPT),
        ("a.tif", tiff(GREY.astype(np.uint16), compression="zlib"), KEPT),
        ("a.tif", tiff(np.dstack(BANDS[:3])), KEPT),
        ("a.tif", tiff(GREY, photometric="miniswhite"), RAISED),
        ("a.tif", tiff(np.dstack(BANDS), photometric="rgb", extrasamples=[0]), RAISED),
        ("a.tif", tiff(BANDS, imagej=True), RAISED),
        ("a.tif", tiff(GREY.astype(np.uint16), extratags=[(274, "H", 1, 3, True)]), RAISED),
        ("a.png", lambda path: path.write_bytes(deep_png(BANDS[:3])), RAISED),
    ],
)
def test_local_files_are_looked_into_and_may_then_be_archived(tmp_path, name, write, expected):
    (folder := tmp_path / "images").mkdir()
    write(folder / name)
    save(folder / "b.png", GREY)
    sources = [(folder, {"members": "*"}), (folder / name, {})]
    for _ in range(2):
        for path, field in sources:
            assert version(tmp_path, {"path": str(path)}, image=field) == expected
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize(
    ("file", "fields", "expected"),
    [
        ("a.zip", {"image": {"members": "images/*"}}, RAISED),
        ("a.zip", {"image": {"members": "*.jpg"}, "label": {"members": "*.png"}}, RAISED),
        ("a.tif.gz", {"image": {}}, RAISED),
        ("a.cxi", {"frames": {}}, RAISED),
        ("a.zip", {"image": {"members": "*.jpg"}, "label": {"members": "*.npy"}}, KEPT),
        ("a.tar", {"image": {"member": "x"}, "label": {"member": "y"}}, KEPT),
        ("content", {"image": {"array": "/x"}}, KEPT),
        ("a.tar", {"diffraction": {"members": "*"}}, KEPT),
    ],
)
def test_downloads_are_judged_by_their_names(tmp_path, file, fields, expected):
    assert version(tmp_path, {"url": f"https://example.org/{file}"}, **fields) == expected


def test_looking_into_files_imports_nothing_heavy(tmp_path):
    np.save(tmp_path / "f.npy", BANDS)
    (tmp_path / "p.csv").write_text("x_um,y_um\n" + "1,2\n3,4\n" * 2)
    script = """if True:
        import sys
        from pathlib import Path
        from longhaul.config.layers import layer_of
        from longhaul.config.load import config_of
        from longhaul.plan.invocation import Invocation
        from longhaul.plan.targets import Plan

        files = {"frames": {"path": "f.npy"}, "positions": {"path": "p.csv"}}
        fields = {name: {"file": name} for name in files}
        dataset = {"files": files, "fields": fields, "geometry": {"pixel_size_m": 1e-7}}
        config = config_of([layer_of("c.yaml", {"datasets": {"d": dataset}})])
        task = Plan(config, Invocation(Path("state"), dry_run=True)).datasets["d"].prepare
        task.check()
        assert task.settings["fields"]["positions"]["scale"]
        assert not {"pandas", "h5py", "torch"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, timeout=120)
