import pytest

from tests import scans
from tests.maintenance.site import Site
from tests.server import Server


@pytest.fixture(scope="session")
def origin():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def star(origin):
    config = scans.miniature({"url": origin.serve("scan", scans.npz(scans.members()))})
    config["experiments"]["star"]["train"]["epochs"] = 1
    return config


@pytest.fixture(scope="session")
def original(tmp_path_factory, star):
    site = Site.create(tmp_path_factory.mktemp("original"), star)
    site.make("infer_star")
    return site


@pytest.fixture
def site(original, tmp_path):
    return original.linked_copy(tmp_path / "site")


@pytest.fixture
def neighbour(site, star, tmp_path):
    """Another project on that one's store."""
    other = Site.create(tmp_path / "neighbour", star | {"store": str(site.store)})
    other.store = site.store
    return other
