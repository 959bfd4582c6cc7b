import os

import pytest

from tests.fetch.downloading import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def waits(monkeypatch):
    """The waits that a download asks for, on a clock that only they advance."""
    waits = []
    monkeypatch.setattr("longhaul.fetch.download.sleep", lambda s, _: waits.append(s))
    monkeypatch.setattr("longhaul.fetch.download.monotonic", lambda: sum(waits))
    return waits


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No proxy, and none of the developer's credentials."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    # S3's client would ask a cloud's metadata address for credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
