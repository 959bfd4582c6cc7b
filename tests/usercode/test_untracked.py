"""What the user's Python depends on is in the key, or the job stops."""

import sqlite3
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset
from longhaul.store import system_files
from longhaul.usercode.packages import package_version

STEP = """
import os, runpy, sqlite3, subprocess, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import h5py, numpy as np

def or_zero(read):
    try:
        return read()
    except Exception:
        return 0

def through_a_file(level):
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{{folder}}/a.h5", "w") as file:
            file["a"] = level
        np.save(f"{{folder}}/b.npy", h5py.File(f"{{folder}}/a.h5")["a"][()])
        return np.load(f"{{folder}}/b.npy")

def plus(values):
    return 0 * values + {}
"""


def level(study, step="steps.py:plus", **settings):
    """What the step makes of a sample."""
    over = {"datasets.d.prepare": [{step: {"field": "input", **settings}}]}
    study.run("export", "d", over)
    return Dataset(study.folder / "results/d.export")[0]["input"][0]


def save_darks(folder, value):
    np.save(folder / "dark.npy", value)
    (folder / "dark.txt").write_text(str(value))
    (folder / "dark.py").write_text(f"dark = {value}")
    with h5py.File(folder / "dark.h5", "w") as file:
        file["dark"] = value
    with sqlite3.connect(folder / "dark.db") as base:
        base.execute(f"pragma user_version = {value}")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("dark.npy", 'np.load("dark.npy")'),
        ("dark.npy", 'np.load(Path.cwd() / "dark.npy")'),
        ("dark.npy", 'or_zero(lambda: np.load("dark.npy"))'),
        ("../dark.npy", 'np.load(Path.cwd().parent / "dark.npy")'),
        ("dark.npy", 'next(ThreadPoolExecutor().map(np.load, ["dark.npy"]))'),
        ("dark.py", 'runpy.run_path("dark.py")["dark"]'),
        ("dark.txt", 'int(subprocess.check_output("cat dark.txt", shell=True))'),
        ("dark.h5", 'h5py.File("dark.h5")["dark"][()]'),
        ("dark.db", 'sqlite3.connect("dark.db").execute("pragma user_version").fetchone()[0]'),
        ("dark.txt", 'int(subprocess.check_output(["cat", "dark.txt"]))'),
    ],
)
def test_a_file_that_is_in_no_key_is_refused_until_it_is_listed(study, name, read):
    folder = (study.folder / name).parent
    study.write({"steps.py": STEP.format(read)})
    save_darks(folder, 1)
    with pytest.raises(
        LonghaulError, match=rf"steps.py(, line \d+,|:plus) reads .*{Path(name).name}.*`code`"
    ):
        level(study)
    assert level(study, code=name) == 1
    save_darks(folder, 7)
    assert level(study, code=name) == 7


def test_its_own_scratch_files_and_the_machines_may_be_read(study):
    study.write({"steps.py": STEP.format('through_a_file(3) * bool(open("/etc/passwd").read())')})
    assert level(study) == 3


@pytest.mark.parametrize("read", ['os.environ["GAIN"]', 'os.getenv("GAIN", 0)'])
def test_a_variable_that_it_reads_is_in_the_key_and_a_token_is_not(study, monkeypatch, read):
    study.write({"steps.py": STEP.format(f'int({read}) * bool(os.environ.get("API_TOKEN"))')})
    for gain in (1, 2):
        monkeypatch.setenv("GAIN", str(gain))
        monkeypatch.setenv("API_TOKEN", "first")
        assert level(study) == gain
    monkeypatch.setenv("API_TOKEN", "second")
    assert (level(study), study.ran) == (2, [])


def test_a_cache_in_the_home_folder_may_be_a_link(study, monkeypatch, tmp_path):
    save_darks(study.folder.parent, 5)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.cache").symlink_to(study.folder.parent)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    study.write({"steps.py": STEP.format('np.load(Path.home() / ".cache/dark.npy")')})
    assert level(study) == 5
    system_files._folders.cache_clear()


def test_a_variable_that_is_listed_is_keyed_whatever_its_name(study, monkeypatch):
    study.write({"steps.py": STEP.format('int(os.environ["DARK_KEY"])')})
    for value in (1, 2):
        monkeypatch.setenv("DARK_KEY", str(value))
        assert level(study, code="$DARK_KEY") == value


def test_the_order_of_a_mapping_in_params_is_in_the_key(study):
    study.write({"steps.py": "def plus(values, table): return 0 * values + [*table.values()][0]"})
    assert level(study, params={"table": {"a": 1, "b": 2}}) == 1
    assert level(study, params={"table": {"b": 2, "a": 1}}) == 2


def install(study, monkeypatch, package, version, source, **metadata):
    site = (
        study.folder.parent / f"{package}{len(list(study.folder.parent.iterdir()))}/site-packages"
    )
    about = {"METADATA": f"Name: the-{package}\nVersion: {version}\n"} | metadata
    about["RECORD"] = f"{package}.py,sha256={hash(source)},1\n"
    files = {site / f"the_{package}-{version}.dist-info" / name: about[name] for name in about}
    study.write(files | {site / f"{package}.py": source})
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, package, raising=False)


def test_the_package_that_provides_a_step_is_keyed_and_what_it_imports_is_not(study, monkeypatch):
    install(study, monkeypatch, "below", "1", "")
    for version in (1, 2):
        source = f"import below\ndef plus(values): return 0 * values + {version}"
        install(study, monkeypatch, "beam", version, source)
        assert level(study, "beam:plus") == version
    install(study, monkeypatch, "below", "2", "")
    assert (level(study, "beam:plus"), study.ran) == (2, [])
    with pytest.raises(
        LonghaulError, match=r'has the version 2 where its job runs.*`version: "2"`'
    ):
        level(study, "beam:plus", version="3")


def test_a_package_from_a_folder_is_keyed_by_its_files_too(study, monkeypatch):
    for value in (1, 2):
        source = f"def plus(values): return 0 * values + {value}"
        install(
            study, monkeypatch, "beam", "0.1", source, **{"direct_url.json": '{"dir_info": {}}'}
        )
        assert level(study, "beam:plus") == value


def test_an_installed_step_is_refused_a_file_too(study, monkeypatch):
    source = "import numpy\ndef plus(values, path): return 0 * values + numpy.load(path)"
    install(study, monkeypatch, "beam", "1", source)
    save_darks(study.folder, 4)
    with pytest.raises(LonghaulError, match=r"beam:plus reads dark\.npy"):
        level(study, "beam:plus", params={"path": "dark.npy"})
    assert level(study, "beam:plus", params={"path": "dark.npy"}, code="dark.npy") == 4


def test_numpy_and_torch_are_in_no_key():
    assert [package_version(name) for name in ("numpy.fft", "torch.nn", "math")] == [None] * 3
    assert package_version("scipy.ndimage") == scipy.__version__


def test_a_credential_that_a_model_would_carry_is_refused(study):
    with pytest.raises(
        LonghaulError, match=r"its hf_token, which results/ would hold.*os\.environ"
    ):
        study.plan({"experiments.e.model.params.hf_token": "Zq123456"})
    with pytest.raises(LonghaulError, match="its db_pwd"):
        study.plan({"experiments.e.model.params.db_pwd": "Zq123456"})
    study.plan({"experiments.e.model.params": {"pad_token": "[PAD]", "image_key": "entry/data"}})
