"""The parts of downloading that planning and local files use too."""

import subprocess
import sys

import pytest

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import origin, public_address
from longhaul.fetch.placeholders import reject_placeholder


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:secret@host:8443/a/b.npz?sig=secret#secret", "https://host:8443/a/b.npz"),
        ("https://me:se@cret@[::1]/b", "https://[::1]/b"),
        ("https://host/package@1.0/b", "https://host/package@1.0/b"),
        ("file:///data/b", "file:///data/b"),
        ("https://me:se/cret@host/b?secret", "https://host/b"),
        ("https://me:se?cret@host/b", "https://…"),
        ("me:secret@host/b", "host/b"),
        ("https://[broken/b?secret", "https://[broken/b"),
    ],
)
def test_a_public_address_holds_no_secret(url, public):
    assert public_address(url) == public


def test_an_origin_is_scheme_host_and_port():
    assert origin("https://me@HOST/a") == origin("https://host:443/b")
    others = ["https://host", "http://host", "http://host:443", "https://sub.host"]
    assert len({origin(url) for url in others}) == len(others)


@pytest.mark.parametrize(
    "head",
    [
        b"<!DOCTYPE html>",
        b"\xef\xbb\xbf\r\n  <HTML lang='en'>",
        b"<!-- a\n> b --> <!-- c --><!doctype html PUBLIC",
        b'<?xml version="1.0"?>\n<html xmlns="x">',
        b"<head><title>Moved</title>",
        "<html>".encode("utf-16"),
    ],
)
def test_a_page_is_refused_with_a_fix(head):
    with pytest.raises(LonghaulError, match=r"^scan\.npz: .*HTML page.*direct link"):
        reject_placeholder(head, "scan.npz")


@pytest.mark.parametrize("lead", [b"", b"\xef\xbb\xbf\n", b"# note\n"])
def test_a_pointer_is_refused_with_a_fix(lead):
    with pytest.raises(LonghaulError, match=r"^scan\.npz: .*Git LFS pointer.*git lfs pull"):
        reject_placeholder(lead + b"version https://git-lfs.github.com/spec/v1\noid", "scan.npz")


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"\x89HDF\r\n\x1a\n<html>",
        b"\xff\xfe\x00",
        b"id,text\n1,<html>\n",
        b'<?xml version="1.0"?><header>',
        b"<!-- <html> --><scan>",
        b"<!-- -->" * 1000,
        b"version 2\n",
    ],
)
def test_data_passes(head):
    reject_placeholder(head, "scan.npz")


def test_planning_imports_no_library_that_downloads():
    program = (
        "import sys, longhaul.fetch.lists.reading; from longhaul.fetch.settings import Source; "
        "Source(url=['https://example.org/a', 'doi:10.5281/zenodo.7/a', 'file:///a']); "
        "sys.exit(bool({'requests', 'fsspec', 'pooch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
