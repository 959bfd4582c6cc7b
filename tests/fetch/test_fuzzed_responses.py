"""Any reply, address or git setting gives the right value, or one error."""

import gzip
import hashlib
import itertools
import os
import shutil
import subprocess
from email.utils import formatdate
from urllib.parse import unquote_to_bytes

import pytest
import requests
from hypothesis import strategies as st
from pydantic import ValidationError
from urllib3.util import parse_url

from longhaul.errors import LonghaulError
from longhaul.fetch import addresses, http_responses
from longhaul.fetch.download import Expected, download
from longhaul.fetch.git import Repository, local_commit
from longhaul.fetch.mirrors import MAX_RETRY_AFTER_S, wait_s
from longhaul.fetch.placeholders import placeholder_problem
from longhaul.fetch.reference import index_address, sibling_url
from longhaul.fetch.settings import Source
from tests.fetch.fuzzing import for_all, mutants, outcomes, rounds
from tests.server import Fault, Server

DATA = bytes(range(60))
DATE = "Sun, 06 Nov 1994 08:49:37 GMT"
# No word here makes a redirect, so no request can leave the test's server.
HEADER_WORDS = [
    *(b"\r\n", b"\n", b" ", b",", b"\0", b"\xa0", b"W/", b"*", b"200", b"206", b"416", b"100"),
    *(b"Transfer-Encoding: chunked\r\n", b"Content-Encoding: gzip\r\n", b"Set-Cookie: \xff=\0\r\n"),
]
ADDRESSES = [
    b"https://me:hunter2@example.org:8443/a/b%20c.npz?sig=s1gned#part",
    b"http://[::1]/a/",
    b"file:///data/a.npy",
    b"s3://bucket/a.npy",
    b"doi:10.5281/zenodo.7/a.npy",
]
ADDRESS_WORDS = [
    *(bytes([mark]) for mark in b"/\\@:?#[]%. \t\n\0"),
    *(b"%00", b"%2F", b"..", b"//", "℀".encode(), "é".encode()),
]


def texts(samples, count, words):
    return (case.decode(errors="surrogateescape") for case in mutants(samples, count, words))


def reply(status, body, *headers):
    usual = [f"HTTP/1.1 {status} -", f"Date: {DATE}", 'ETag: "1"', "Connection: close"]
    modified = "Last-Modified: Sat, 05 Nov 1994 08:49:37 GMT"
    return "\r\n".join([*usual, modified, *headers, "", ""]).encode() + body


@rounds(70)
@pytest.mark.parametrize("sha256", [hashlib.sha256(DATA).hexdigest(), None], ids=["pinned", "not"])
def test_any_reply_gives_a_whole_file_or_an_error(sha256, count, tmp_path, waits):
    packed, cut = gzip.compress(DATA, mtime=0), reply(200, DATA[:20], "Content-Length: 60")
    samples = [
        cut,
        reply(206, DATA[20:], "Content-Length: 40", "Content-Range: bytes 20-59/60"),
        reply(200, b"3c;x\r\n" + DATA + b"\r\n0\r\nA: b\r\n\r\n", "Transfer-Encoding: chunked"),
        reply(200, packed, f"Content-Length: {len(packed)}", "Content-Encoding: gzip"),
        reply(503, b"", f"Retry-After: {DATE}", "Set-Cookie: a=b; Max-Age=9; Path=/"),
    ]
    folder, is_resumed = tmp_path / "job", itertools.cycle([True, False])

    def fetch(raw):
        shutil.rmtree(folder, ignore_errors=True)
        first = [Fault(raw=cut)] * next(is_resumed) + [Fault(raw=raw)]
        url = server.serve("scan", DATA, first=first)
        return download([url], folder / "scan", folder, Expected(sha256=sha256), label="it")

    with Server() as server:
        for raw, result in outcomes(fetch, mutants(samples, count, HEADER_WORDS)):
            content = (folder / "scan").read_bytes()
            assert result.sha256 == hashlib.sha256(content).hexdigest()
            # With no pin, a server that sends other bytes in good form must be believed.
            assert content == DATA or (not sha256 and content.removeprefix(DATA[:20]) in raw)


@rounds(2000)
def test_any_header_has_a_meaning_that_can_be_used(count):
    samples = [b"bytes 20-59/60", b"40, 40", b'"tag"', DATE.encode(), b"Sunday, 06-Nov-94 8:49 +01"]
    samples.append(b'"api";r=0;t=55')
    for value in (case.decode("latin-1") for case in mutants(samples, count, HEADER_WORDS)):
        if span := http_responses.content_range({"Content-Range": value}):
            assert 0 <= span.start < (span.file_size or 2**64) <= 2**64
        if length := http_responses.content_length({"Content-Length": value}):
            assert set(map(int, value.replace(",", " ").split())) == {length}
        for headers in ({"Retry-After": value}, {"Retry-After": DATE, "Date": value}):
            assert 1 <= wait_s(1, http_responses.retry_after_s(headers)) <= MAX_RETRY_AFTER_S
        assert 0 <= http_responses.quota_reset_s({"RateLimit": value}) < 1e20
        headers = {"ETag": value, "Last-Modified": value, "Date": DATE}
        if etag := http_responses.version_of(headers, None).etag:
            requests.utils.check_header_validity(("If-Range", etag))


@rounds(30)
def test_ranges_and_dates_that_a_server_writes_are_read_back(count):
    sizes = st.lists(st.integers(0, 10**18), min_size=3, max_size=3).map(sorted)

    @for_all(count, sizes, st.integers(1, 2**32), st.integers(-2, 2))
    def _(sizes, now_s, age_s):
        first, last, size = sizes
        span = http_responses.content_range({"Content-Range": f"bytes {first}-{last}/{size}"})
        assert span == (http_responses.ContentRange(first, size) if last < size else None)
        now, then = (formatdate(moment, usegmt=True) for moment in (now_s, now_s - age_s))
        version = http_responses.version_of({"Date": now, "Last-Modified": then}, size)
        assert version.validator == (then if age_s > 0 else None)
        assert http_responses.retry_after_s({"Date": now, "Retry-After": then}) == max(0, -age_s)


def validated(kind, given):
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise LonghaulError(str(error)) from None


@rounds(1500)
def test_an_address_that_passes_means_the_same_to_us_and_to_requests(count):
    """Nothing is sent."""

    def checked(url):
        addresses.public_address(url)
        return validated(Source, {"url": url}).url[0]

    for _, url in outcomes(checked, texts(ADDRESSES, count, ADDRESS_WORDS)):
        name, origin = addresses.file_name(url), addresses.origin(url)
        assert name.strip(".")
        assert not {"/", "\0"} & set(name)
        assert addresses.fingerprint(url)
        if not origin and not addresses.is_local(url):
            assert addresses.host_of(url) or addresses.doi_parts(url)
            continue
        if origin is None:
            assert addresses.file_path(url).is_absolute()
            assert b"\0" not in os.fsencode(addresses.file_path(url))
            continue
        assert addresses.origin(sibling_url(index_address(url), "manifest.json")) == origin
        try:
            sent, public = parse_url(url), parse_url(addresses.public_address(url))
        except ValueError:
            continue
        assert (public.auth, public.query, public.host) == (None, None, sent.host)
        if origin[1].isascii() and "%" not in origin[1]:
            assert (sent.scheme, sent.host.strip("[]")) == origin[:2]
        if login := addresses.url_credentials(url):
            assert login[1] in unquote_to_bytes(url)


@rounds(1000)
def test_a_checksum_is_taken_only_if_it_is_one(count):
    digest = hashlib.sha256().hexdigest()
    cases = texts([digest.encode(), f" {digest.upper()}\n".encode()], count, ["٣".encode(), b"_"])
    for text, source in outcomes(lambda text: validated(Source, {"sha256": text}), cases):
        assert source.sha256 == bytes.fromhex(text.strip()).hex()
        assert len(source.sha256) == len(digest)


@pytest.mark.parametrize("key", ["size", "timeout_s", "max_expanded_gb"])
def test_a_number_that_no_float_or_socket_holds_is_refused(key):
    with pytest.raises(ValidationError, match="less than or equal"):
        Source.model_validate({key: 10**300})


@rounds(1000)
def test_the_start_of_any_file_is_data_or_a_placeholder(count):
    page, pointer = "<!-- a --><html>", b"# a\nversion https://git-lfs.github.com/spec/v1\n"
    for head in mutants([page.encode(), page.encode("utf-16"), pointer], count, [b"<!--", b"#"]):
        if fault := placeholder_problem(head):
            assert (b"<" if "HTML" in fault else b"git-lfs") in head


@rounds(1000)
def test_git_settings_that_pass_are_no_option_or_command_and_hide_their_password(count):
    """No server is asked."""
    samples = [*ADDRESSES, b"git@example.org:a/b.git", b"~/repo", b"ssh://example.org/a"]
    cases = texts(samples, count, [*ADDRESS_WORDS, b"-", b"ext::", b"~"])
    for _, repository in outcomes(lambda url: validated(Repository, url), cases):
        assert not repository.address.startswith(("-", "ext::"))
        assert b"\0" not in os.fsencode(repository.address)
        assert not repository.address.startswith("https://me:hunter2")


@pytest.mark.parametrize("url", ["ssh://me:hunter2@example.org/a", "git://me:hun/ter2@example.org"])
def test_a_git_password_that_would_reach_a_receipt_is_refused(url):
    with pytest.raises(ValidationError, match="holds a password"):
        Repository(url=url)
    for plain in ("ssh://me@example.org:22/a@b", "ssh://example.org:22/a@b", "ssh://[::1]/a@b"):
        assert Repository(url=plain).address == plain


@rounds(60)
def test_any_ref_gives_the_commit_or_an_error(count, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ("init -b main", "commit --allow-empty -m a", "tag v1"):
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    commit = (tmp_path / ".git/refs/heads/main").read_text().strip()

    def resolve(ref):
        return local_commit(validated(Repository, {"url": str(tmp_path), "ref": ref}), "it")

    cases = texts([b"main", b"refs/tags/v1"], count, [b"v1", b"-", b"..", b"@{0}", b"\0", b"HEAD"])
    assert {found for _, found in outcomes(resolve, cases)} == {commit}
