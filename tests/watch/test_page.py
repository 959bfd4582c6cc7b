"""Only the user who watches a scan can open its page."""

from urllib.error import HTTPError
from urllib.parse import urljoin

import pytest

from longhaul.watch.page import serving
from tests.watching import fetch, status_at


def test_the_page_needs_its_token_which_only_the_user_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with serving(0) as page:
        page.shown = {"frames": 7}, page.shown[1]
        assert status_at(page.url)["frames"] == 7
        page.asked_at_s = -10
        for path in ("/", "/status.json", "/guess/status.json", f"/{page.token[:-1]}/status.json"):
            with pytest.raises(HTTPError, match="403"):
                fetch(urljoin(page.url, path))
    with serving(0) as later:
        assert later.token == page.token
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("watch_token")] == [0]


def test_without_a_home_each_scan_has_its_own_token(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with serving(0) as first, serving(0) as second:
        assert first.token != second.token
