import pytest

from tests.stages.bench import Bench


@pytest.fixture
def bench(tmp_path, monkeypatch):
    # A shell could take any of these characters amiss.
    folder = tmp_path / 'it\'s "a" $HOME'
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRACE", str(folder / "trace"))
    return Bench(folder)
