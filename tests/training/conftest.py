import pytest

from tests.training.toys import write_data


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def apart(tmp_path_factory):
    """Gives a task's folder in a store of its own, where it has no relatives."""
    return lambda: new_task(tmp_path_factory.mktemp("train"))


@pytest.fixture
def folder(tmp_path):
    return new_task(tmp_path)


def new_task(stage):
    (stage / "toy").mkdir()
    return stage / "toy"
