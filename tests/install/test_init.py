from argparse import Namespace

import pytest

from longhaul.cli import init
from longhaul.errors import LonghaulError
from tests.project import REPOSITORY


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_project_has_the_config_and_profiles_and_no_copy_of_the_rules(tmp_path):
    init.run(Namespace(folder=tmp_path / "new" / "my study"))
    project = tmp_path / "new" / "my study"
    names = {".gitignore", "Snakefile", "config", "profiles", "local", "slurm"}
    assert {path.name for path in project.iterdir()} == names
    for name in ("config/config.yaml", "config/examples/membrane.yaml", "slurm/profile.yaml"):
        assert (project / name).read_bytes() == (REPOSITORY / name).read_bytes()


def test_it_overwrites_nothing_and_says_what_it_kept(tmp_path, capsys):
    (tmp_path / "config").mkdir()
    (tmp_path / "slurm").mkdir()
    (tmp_path / ".gitignore").symlink_to("elsewhere")
    for name in ("Snakefile", "config/config.yaml"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    init.run(Namespace(folder=tmp_path))
    assert before.items() < contents(tmp_path).items()
    said = capsys.readouterr().out
    assert said.count("Kept your") == 4
    assert "does not load longhaul" in said


def test_a_second_time_it_only_brings_back_what_is_gone(tmp_path, capsys):
    init.run(Namespace(folder=tmp_path))
    whole = contents(tmp_path)
    (tmp_path / "profiles" / "slurm" / "profile.yaml").unlink()
    init.run(Namespace(folder=tmp_path))
    assert contents(tmp_path) == whole
    assert "Kept" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [("profiles", "profiles is not a folder"), ("workflow/Snakefile", "is a workflow already")],
)
def test_it_writes_nothing_where_a_project_would_not_work(tmp_path, obstacle, message):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(LonghaulError, match=message):
        init.run(Namespace(folder=tmp_path))
    assert contents(tmp_path) == before
