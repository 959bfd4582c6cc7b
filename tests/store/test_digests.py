import hashlib
import os
import time

import pytest

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.job import LocalInput
from longhaul.store import digests


def test_a_file_is_read_once_and_again_only_after_a_change(tmp_path, monkeypatch):
    reads, real = [], durable.file_digest
    monkeypatch.setattr(durable, "file_digest", lambda *a: reads.append(a) or real(*a))
    monkeypatch.setattr(digests, "SETTLED_AFTER_S", 0.02)
    path = tmp_path / "scan"
    for content in (b"one", b"two"):
        path.write_bytes(content)
        os.utime(path, (5, 5))
        time.sleep(0.05)
        for _ in range(3):
            found = digests.cached_digest(path, tmp_path / "memory")
            assert found == hashlib.sha256(content).hexdigest()
    assert len(reads) == 2


def test_a_job_notices_a_local_file_that_changes_under_it(tmp_path):
    path = tmp_path / "scan"
    path.write_bytes(b"one")
    source = LocalInput(path, hashlib.sha256(b"one").hexdigest(), tmp_path / "memory")
    path.touch()
    source.check()
    path.write_bytes(b"other")
    with pytest.raises(LonghaulError, match="scan has changed"):
        source.check()
