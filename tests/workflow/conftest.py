import hashlib

import pytest

from tests import scans
from tests.project import Project
from tests.server import Server


@pytest.fixture(scope="session")
def scan_bytes():
    return scans.packed(scans.members())


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def config(server, scan_bytes):
    url = server.serve("scan.npz.bz2", scan_bytes)
    return scans.miniature({"url": url, "sha256": hashlib.sha256(scan_bytes).hexdigest()})


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, config):
    """One run from the URL to the picture. Tests only read it."""
    project = Project.create(tmp_path_factory.mktemp("unbroken"), config)
    project.first_run = project.run("infer_star")
    return project


@pytest.fixture
def finished(unbroken, tmp_path):
    return unbroken.copy(tmp_path / "moved")


@pytest.fixture
def fresh(config, tmp_path):
    return Project.create(tmp_path / "fresh", config)
