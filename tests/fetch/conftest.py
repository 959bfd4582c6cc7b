import os

import pytest

from longhaul import durable
from longhaul.fetch.unpacking import tree
from tests import volumes
from tests.fetch.downloading import Job
from tests.planned import Planned


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The folder of a reference dataset."""
    (folder := tmp_path_factory.mktemp("exporter") / "volumes").mkdir()
    for number in range(3):
        (folder / f"{number}.npy").write_bytes(volumes.saved(volumes.diffraction(number, 8)))
    dataset = {
        "files": {"all": {"path": str(folder)}},
        "fields": {"diffraction": {"file": "all", "members": "*"}},
        "prepare": [{"upsample": {"size": 32}}],
        "split": {"by": "range", "train": [0, 1], "val": [1, 2], "test": [2, 3]},
    }
    Planned(folder.parent, {"datasets": {"d": dataset}}).run("export", "d")
    return folder.parent / "results" / "d.export"


@pytest.fixture
def waits(monkeypatch):
    """The waits that a download asks for, on a clock that only they advance."""
    waits = []
    monkeypatch.setattr("longhaul.fetch.download.sleep", lambda s, _: waits.append(s))
    monkeypatch.setattr("longhaul.fetch.download.monotonic", lambda: sum(waits))
    return waits


@pytest.fixture(autouse=True)
def flushed(monkeypatch):
    """The paths that were flushed, with no wait for the disk."""
    paths = []
    for module in (durable, tree):
        monkeypatch.setattr(module, "flush", lambda path: paths.append(os.stat(path) and path))
    return paths


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path_factory):
    """No proxy, and none of the developer's credentials."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for name in ("NETRC", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "absent"))
    # S3's client would ask a cloud's metadata address for credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
