import shutil
from pathlib import Path

import pytest

from longhaul.errors import LonghaulError
from longhaul.store.code import Code, frozen, named_files


def study(folder: Path) -> Path:
    for name in ("run.sh", "lib/a.py", "lib/deep/b.py", "lib/.hidden", "lib/__pycache__/a.pyc"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def code_of(root: Path, *patterns: str) -> Code:
    return Code.of("code", named_files("code", patterns, root))


def test_a_key_is_of_names_and_contents_wherever_they_lie(tmp_path):
    here, there = study(tmp_path / "here"), study(tmp_path / "there")
    code = code_of(here, "run.sh", "lib")
    assert list(code.sha256s) == ["lib/a.py", "lib/deep/b.py", "run.sh"]
    assert code_of(there, "lib/**", str(there / "run.sh")).digest == code.digest
    assert code_of(there, "../here/lib", "./run.sh").digest == code.digest
    (there / "lib/deep/b.py").write_text("edited")
    assert code_of(there, "run.sh", "lib").digest != code.digest


def test_an_edit_does_not_reach_the_copy_and_a_purged_copy_is_mended(tmp_path):
    root, store = study(tmp_path / "study"), tmp_path / "store"
    code = code_of(root, "lib")
    copy = code.freeze(store)
    shutil.rmtree(copy / "lib/deep")
    with pytest.raises(LonghaulError, match="purged"):
        frozen(store, code.digest)
    code.freeze(store)
    (root / "lib/a.py").write_text("edited")
    assert (frozen(store, code.digest) / "lib/a.py").read_text() == "lib/a.py"
    with pytest.raises(LonghaulError, match=r"a\.py has changed"):
        code.freeze(tmp_path / "other")


def test_a_name_that_finds_nothing_or_clashes_is_refused(tmp_path):
    here, there = study(tmp_path / "here"), study(tmp_path / "there")
    with pytest.raises(LonghaulError, match=r"code: \*\.jl names no file"):
        code_of(here, "*.jl")
    with pytest.raises(LonghaulError, match=r"would both be run\.sh"):
        code_of(here, "run.sh", str(there / "run.sh"))
