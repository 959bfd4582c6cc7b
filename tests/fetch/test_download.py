import base64
import errno
import gzip
import hashlib
import http.client
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import requests
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longhaul import __version__
from longhaul.errors import LonghaulError
from longhaul.fetch.download import Downloaded, Expected
from longhaul.fetch.http_session import Session
from longhaul.fetch.partial import PARTIAL_NAME, STATE_NAME, PartialFile, read_state
from longhaul.fetch.tokens import read_token
from tests.fetch.downloading import CUT, DATA, LABEL, PINNED, SHA256, UNPINNED, Job
from tests.server import Fault, Listener, Server, certified, dead_address

OTHER = random.Random(1).randbytes(len(DATA))
PAGE = b"<!DOCTYPE html>\n<html><body>Please sign in</body></html>"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{SHA256}\nsize 200000\n".encode()
TOKEN = "s3cret-t0ken"
GZIP = Fault(headers={"Content-Encoding": "gzip"})

pinned_or_not = pytest.mark.parametrize("expected", [PINNED, UNPINNED], ids=["pinned", "unpinned"])


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def second():
    with Server() as server:
        yield server


@pytest.fixture(autouse=True)
def logins(monkeypatch, tmp_path, waits):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("DATA_TOKEN", TOKEN)


class TestVerifying:
    def test_a_file_arrives_with_its_digest_size_and_source(self, job, server):
        url = server.serve("scan", DATA)
        md5, sha1 = hashlib.md5(DATA).hexdigest(), hashlib.sha1(DATA).hexdigest()
        result = job.run(url, Expected(len(DATA), md5, sha1, SHA256))
        assert result == Downloaded(SHA256, len(DATA), url)
        assert job.target.read_bytes() == DATA
        assert server.header("Accept-Encoding") == ["identity"]
        assert server.header("User-Agent") == [f"longhaul/{__version__}"]

    def test_an_empty_file_is_a_file(self, job, server):
        assert job.fetch(server.serve("scan", b""), Expected(size=0)) == b""

    @pytest.mark.parametrize("algorithm", ["md5", "sha1", "sha256"])
    def test_a_wrong_checksum_gives_both_values_and_leaves_nothing(self, job, server, algorithm):
        pinned, actual = (hashlib.new(algorithm, data).hexdigest() for data in (OTHER, DATA))
        message = job.fail(server.serve("scan", DATA), Expected(**{algorithm: pinned}))
        assert f"expected {pinned}, got {actual}" in message
        assert len(server.requests) == 1
        assert not job.leftovers()

    def test_a_wrong_size_is_refused_without_waiting_for_the_body(self, job, server):
        url = server.serve("scan", DATA, Fault(stall_after=10_000))
        assert "expected 5 bytes, got 200000" in job.fail(url, Expected(size=5))

    def test_nothing_is_written_beyond_the_expected_size(self, job, server, monkeypatch):
        written, append = [], PartialFile.append
        monkeypatch.setattr(
            PartialFile, "append", lambda p, c: (written.append(len(c)), append(p, c))
        )
        url = server.serve("scan", DATA, Fault(framing="chunked"))
        assert "expected 70000 bytes, got at least" in job.fail(url, Expected(size=70_000))
        assert 0 < sum(written) <= 70_000
        assert not job.leftovers()

    def test_a_complete_but_short_file_is_a_wrong_size(self, job, server):
        url = server.serve("scan", DATA, Fault(framing="chunked"))
        assert "expected 300000 bytes, got 200000" in job.fail(url, Expected(size=300_000))

    @pytest.mark.parametrize("framing", ["length", "chunked", "close"])
    @pytest.mark.parametrize("expected", [PINNED, UNPINNED, Expected(size=len(DATA))])
    def test_a_body_cut_short_is_never_taken_for_whole(self, job, server, framing, expected):
        url = server.serve("scan", DATA, replace(CUT, framing=framing, ranges="ignore"))
        message = job.fail(url, expected, retries=1)
        assert "cut short" in message or "Set size or sha256" in message

    @pytest.mark.parametrize("expected", [PINNED, Expected(size=len(DATA))])
    def test_a_pin_lets_a_server_without_lengths_be_used(self, job, server, expected):
        unframed = Fault(framing="close")
        url = server.serve("scan", DATA, unframed, first=[replace(unframed, cut_after=9)])
        assert job.fetch(url, expected) == DATA

    @pytest.mark.parametrize(("body", "name"), [(PAGE, "HTML page"), (POINTER, "LFS pointer")])
    @pytest.mark.parametrize("expected", [PINNED, UNPINNED, Expected(size=len(DATA)), Expected(9)])
    @pytest.mark.parametrize("framing", ["length", "close"])
    def test_a_placeholder_is_named_as_one(self, job, server, body, name, expected, framing):
        message = job.fail(server.serve("scan", body, Fault(framing=framing)), expected)
        assert name in message
        assert "wrong" not in message
        assert not job.leftovers()

    def test_a_page_that_comes_in_pieces_is_still_known(self, job, server):
        assert "HTML page" in job.fail(server.serve("scan", PAGE, first=[Fault(cut_after=5)]))

    def test_a_page_that_matches_its_checksum_is_accepted(self, job, server):
        expected = Expected(md5=hashlib.md5(PAGE).hexdigest())
        assert job.fetch(server.serve("scan", PAGE), expected) == PAGE

    def test_a_length_may_be_repeated(self, job, server):
        twice = Fault(headers={"Content-Length": "200000, 200000"})
        assert job.fetch(server.serve("scan", DATA, twice)) == DATA

    @pytest.mark.parametrize("length", ["9" * 5000, "9" * 400, "-1", "1e3"], ids=len)
    def test_an_impossible_length_vouches_for_nothing(self, job, server, length):
        url = server.serve("scan", DATA, Fault(headers={"Content-Length": length}))
        message = job.fail(url, retries=0)
        assert "gives no length" in message or "cut short" in message

    @pytest.mark.parametrize("coding", ["chunked ", "identity, chunked"])
    def test_the_framing_of_chunks_is_never_taken_for_data(self, job, server, coding):
        fault = Fault(framing="chunked", headers={"Transfer-Encoding": coding})
        # Releases of Python differ in which spellings they undo.
        with suppress(LonghaulError):
            job.run(server.serve("scan", DATA, fault))
        assert not job.target.exists() or job.target.read_bytes() == DATA

    def test_data_labelled_as_html_is_data(self, job, server):
        url = server.serve("scan", DATA, Fault(headers={"Content-Type": "text/html"}))
        assert job.fetch(url) == DATA

    def test_memory_does_not_grow_with_the_file(self, job, tmp_path):
        source = tmp_path / "large"
        source.write_bytes(bytes(24 << 20))
        tracemalloc.start()
        try:
            job.run(source.as_uri())
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


class TestContentEncoding:
    packed = gzip.compress(DATA, mtime=0)
    pin = Expected(sha256=hashlib.sha256(packed).hexdigest())

    @pytest.mark.parametrize("name", ["scan.tar.gz", "files/1234"])
    def test_a_gz_file_matches_its_published_checksum(self, job, server, name):
        url = server.serve(name, self.packed, GZIP, first=[replace(GZIP, cut_after=50_000)])
        assert job.fetch(url, self.pin) == self.packed

    def test_an_unpinned_gz_file_stays_packed(self, job, server):
        assert job.fetch(server.serve("scan.gz", self.packed, GZIP)) == self.packed

    @pinned_or_not
    def test_compression_that_was_not_asked_for_is_undone(self, job, server, expected):
        url = server.serve("scan.npy", self.packed, GZIP, first=[replace(GZIP, cut_after=50_000)])
        assert job.fetch(url, expected) == DATA

    @pytest.mark.parametrize("coding", ["X-Gzip", "aws-chunked,gzip", "gzip, identity"])
    def test_gzip_is_undone_however_it_is_named(self, job, server, coding):
        fault = Fault(headers={"Content-Encoding": coding})
        assert job.fetch(server.serve("scan", self.packed, fault)) == DATA

    @pytest.mark.parametrize("coding", ["", "UTF-8", "aws-chunked", "identity"])
    def test_a_word_that_names_no_coding_means_nothing(self, job, server, coding):
        fault = Fault(headers={"Content-Encoding": coding})
        assert job.fetch(server.serve("scan", DATA, fault)) == DATA

    @pytest.mark.parametrize("coding", ["br", "deflate", "gzip, gzip"])
    def test_another_coding_is_kept_only_if_it_is_pinned(self, job, server, coding):
        url = server.serve("scan", self.packed, Fault(headers={"Content-Encoding": coding}))
        assert "Content-Encoding other than one gzip" in job.fail(url)
        assert job.fetch(url, self.pin) == self.packed

    @pytest.mark.parametrize("body", [packed[:90_000], packed[:-4], packed + b"?" + packed[1:]])
    def test_a_whole_reply_of_a_broken_gzip_is_not_taken_for_the_file(self, job, server, body):
        assert "cut short or corrupt" in job.fail(server.serve("scan", body, GZIP))

    def test_a_wrong_checksum_quotes_the_file_as_published(self, job, server):
        url = server.serve("scan.gz", self.packed, GZIP)
        assert f"got {self.pin.sha256}" in job.fail(url, Expected(sha256="0" * 64))


class TestPublishing:
    @pinned_or_not
    def test_a_finished_target_is_not_fetched_again(self, job, server, expected):
        urls = [server.url("missing"), server.serve("scan", DATA)]
        assert job.run(urls, expected) == job.run(urls, expected)
        assert len(server.requests) == 2

    def test_a_damaged_target_is_replaced(self, job, server):
        job.run(url := server.serve("scan", DATA), PINNED)
        job.target.write_bytes(OTHER)
        assert job.fetch(url, PINNED) == DATA

    @pinned_or_not
    def test_a_guard_stops_the_rename_and_costs_no_download(self, job, server, expected):
        def guard():
            assert job.partial.read_bytes() == DATA
            raise LonghaulError(f"{LABEL}: lock lost")

        assert "lock lost" in job.fail(url := server.serve("scan", DATA), expected, guard=guard)
        assert job.fetch(url, expected) == DATA
        assert len(server.requests) == 1

    def test_work_may_be_on_another_file_system(self, job, server, monkeypatch):
        def replace_within_a_folder(source, target):
            if source.parent != target.parent:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            os.replace(source, target)

        monkeypatch.setattr(Path, "replace", replace_within_a_folder)
        assert job.fetch(server.serve("scan", DATA)) == DATA
        assert not job.partial.exists()

    def test_a_full_disk_is_not_retried_and_keeps_the_partial(self, job, server, monkeypatch):
        append = PartialFile.append

        def append_until_full(partial, chunk):
            if partial.size >= 50_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            append(partial, chunk)

        url = server.serve("scan", DATA, first=[CUT])
        with monkeypatch.context() as patch:
            patch.setattr(PartialFile, "append", append_until_full)
            with pytest.raises(OSError, match="No space"):
                job.run([url, url])
        assert job.fetch(url) == DATA
        assert server.header("Range") == [None, "bytes=50000-", "bytes=50000-"]


class TestResuming:
    @pinned_or_not
    def test_a_download_goes_on_after_kill_9(self, job, server, expected):
        url = server.serve("scan", DATA, first=[Fault(stall_after=120_000)])
        program = (
            "import sys, pathlib; from longhaul.fetch.download import Expected, download; "
            f"download(sys.argv[1:2], *map(pathlib.Path, sys.argv[2:]), {expected!r}, label='x')"
        )
        with subprocess.Popen([sys.executable, "-c", program, url, job.target, job.work]) as child:
            try:
                wait_until(lambda: is_kept(job, expected, 120_000) or child.poll() is not None)
            finally:
                child.kill()
        assert child.returncode == -signal.SIGKILL
        assert not job.target.exists()
        assert job.fetch(url, expected) == DATA
        assert int(server.header("Range")[1].removeprefix("bytes=").rstrip("-")) > 60_000

    @pytest.mark.parametrize("validator", ["etag", "date"])
    def test_a_dropped_connection_goes_on_where_it_stopped(self, job, server, validator):
        good = Fault(validator=validator)
        url = server.serve("scan", DATA, good, first=[replace(good, cut_after=50_000)])
        assert job.fetch(url) == DATA
        assert server.header("Range") == [None, "bytes=50000-"]
        assert bool(server.header("If-Range")[1]) == (validator == "etag")

    @pytest.mark.parametrize("etag", ['W/"1"', "unquoted", '\xa0"1"'])
    def test_if_range_holds_only_a_strong_tag_and_the_rest_still_resume(self, job, server, etag):
        good = Fault(validator="date", headers={"ETag": etag})
        url = server.serve("scan", DATA, good, first=[replace(good, cut_after=50_000)])
        assert job.fetch(url) == DATA
        assert server.header("Range") == [None, "bytes=50000-"]
        assert server.header("If-Range") == [None, None]

    @pytest.mark.parametrize("headers", [{}, {"Content-Range": "bytes 50000-199999/200000"}])
    def test_a_part_that_comes_as_a_200_is_not_taken_for_the_file(self, job, server, headers):
        framing = "chunked" if headers else "length"
        part = Fault(body=DATA[50_000:], ranges="ignore", headers=headers, framing=framing)
        assert job.fetch(server.serve("scan", DATA, first=[CUT, part])) == DATA

    def test_a_range_unit_may_be_in_capitals(self, job, server):
        loud = Fault(headers={"Content-Range": "Bytes 50000-199999/200000"})
        assert job.fetch(server.serve("scan", DATA, first=[CUT, loud])) == DATA
        assert len(server.requests) == 2

    def test_a_silent_server_times_out_and_is_asked_for_the_rest(self, job, server):
        url = server.serve("scan", DATA, first=[Fault(stall_after=50_000)])
        assert job.fetch(url, timeout_s=0.3) == DATA
        assert server.header("Range")[-1]

    @pytest.mark.parametrize(
        "fault",
        [
            Fault(ranges="ignore"),
            Fault(ranges="refuse"),
            Fault(range_shift=1000),
            Fault(range_shift=-1000),
            Fault(range_limit=40_000),
            Fault(headers={"Content-Range": "bytes 50000-50001/200000"}, range_shift=7),
            Fault(headers={"Content-Range": "nonsense"}),
            Fault(headers={"Content-Range": f"bytes 50000-199999/{'9' * 5000}"}),
        ],
    )
    def test_odd_answers_to_a_range_give_the_same_bytes(self, job, server, fault):
        assert job.fetch(server.serve("scan", DATA, fault, first=[CUT]), retries=0) == DATA

    @pytest.mark.parametrize("validator", ["etag", "weak etag", "date", "none"])
    @pytest.mark.parametrize("ignores_if_range", [False, True])
    def test_a_changed_file_is_never_spliced(self, job, server, validator, ignores_if_range):
        fault = Fault(validator=validator, ignores_if_range=ignores_if_range)
        job.interrupt(server, cut=replace(fault, cut_after=50_000))
        assert job.fetch(server.serve("scan", OTHER, fault)) == OTHER

    def test_a_part_that_names_no_version_is_not_trusted(self, job, server):
        job.interrupt(server)
        url = server.serve("scan", OTHER, Fault(validator="none", ignores_if_range=True))
        assert job.fetch(url) == OTHER

    def test_a_part_of_a_file_of_unknown_size_is_not_taken_for_the_rest(self, job, server):
        job.interrupt(server, cut=replace(CUT, framing="chunked"))
        part = Fault(range_limit=1000, headers={"Content-Range": "bytes 50000-50999/*"})
        assert job.fetch(server.serve("scan", DATA, first=[part])) == DATA

    def test_a_slow_server_is_not_timed_out(self, job, server):
        url = server.serve("scan", DATA, Fault(bytes_per_s=500_000))
        assert job.fetch(url, timeout_s=0.3) == DATA

    @pytest.mark.parametrize(
        "sent", ["Sun, 06 Nov 1994 08:49:37 GMT", "Sun Nov  6 08:49:37 1994", "1 Jan 1990 1:00", ""]
    )
    def test_a_date_that_is_not_older_than_the_reply_is_no_validator(self, job, server, sent):
        modified = "Sun, 06 Nov 1994 08:49:37 GMT"
        fresh = Fault(validator="none", headers={"Date": sent, "Last-Modified": modified})
        job.run(server.serve("scan", DATA, fresh, first=[replace(fresh, cut_after=50_000)]))
        assert server.header("Range") == [None, None]

    @pinned_or_not
    @pytest.mark.parametrize("validator", ["weak etag", "none"])
    def test_without_a_validator_only_a_pinned_file_resumes(self, job, server, expected, validator):
        job.interrupt(server, expected, replace(CUT, validator=validator))
        assert job.fetch(server.serve("scan", DATA, Fault(validator=validator)), expected) == DATA
        assert server.header("Range") == ["bytes=50000-" if expected.sha256 else None]

    @pinned_or_not
    def test_only_a_pinned_file_continues_on_another_mirror(self, job, server, second, expected):
        job.interrupt(server, expected)
        assert job.fetch([server.url("scan"), second.serve("scan", DATA)], expected) == DATA
        assert second.header("Range") == ["bytes=50000-" if expected.sha256 else None]
        assert second.header("If-Range") == [None]

    def test_another_query_is_another_file(self, job, server):
        job.interrupt(server)
        job.run(server.serve("scan", DATA) + "?id=2")
        assert server.header("Range") == [None]

    def test_the_mirror_that_gave_the_partial_is_asked_first(self, job, server, second):
        job.interrupt(server)
        assert job.fetch([second.serve("scan", DATA), server.serve("scan", DATA)]) == DATA
        assert not second.requests

    @pytest.mark.parametrize(
        ("expected", "ranges"), [(UNPINNED, ["bytes=50000-"]), (PINNED, ["bytes=54096-", None])]
    )
    def test_garbage_left_by_a_crash_never_reaches_the_target(self, job, server, expected, ranges):
        job.interrupt(server, expected)
        job.partial.write_bytes(DATA[:50_000] + bytes(4096))
        assert job.fetch(server.serve("scan", DATA), expected, retries=0) == DATA
        assert server.header("Range") == ranges

    @pinned_or_not
    @pytest.mark.parametrize("name", [PARTIAL_NAME, STATE_NAME])
    @pytest.mark.parametrize("content", [None, b"", b'{"version": 3}'])
    def test_a_damaged_work_folder_does_no_harm(self, job, server, expected, name, content):
        job.interrupt(server, expected)
        (job.work / name).unlink()
        if content is not None:
            (job.work / name).write_bytes(content)
        assert job.fetch(server.serve("scan", DATA), expected) == DATA

    def test_a_wrong_file_is_fetched_from_zero_only_once_more(self, job, server):
        assert "wrong sha256" in job.fail(server.serve("scan", OTHER, CUT), PINNED)
        assert server.header("Range").count(None) == 2
        assert not job.leftovers()

    @pinned_or_not
    def test_a_login_page_does_not_cost_the_partial(self, job, server, expected):
        job.interrupt(server, expected)
        assert "HTML page" in job.fail(server.serve("scan", PAGE), expected)
        assert job.partial.read_bytes() == DATA[:50_000]

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(
        expected=st.sampled_from([PINNED, UNPINNED, Expected(size=len(DATA))]),
        faults=st.lists(
            st.builds(
                Fault,
                status=st.sampled_from([None, None, None, 429, 503]),
                cut_after=st.integers(0, len(DATA) // 2),
                ranges=st.sampled_from(["honour", "honour", "ignore", "refuse"]),
                range_shift=st.sampled_from([0, 0, -70_000, -1, 1]),
                range_limit=st.none() | st.integers(1, len(DATA)),
                ignores_if_range=st.booleans(),
                validator=st.sampled_from(["etag", "etag", "weak etag", "date", "none"]),
                framing=st.sampled_from(["length", "chunked"]),
            ),
            max_size=8,
        ),
    )
    def test_any_run_of_faults_gives_the_same_bytes(self, server, second, expected, faults):
        urls = [server.serve("a", DATA, first=faults), second.serve("a", DATA, first=faults[::-1])]
        with tempfile.TemporaryDirectory() as folder:
            assert Job(Path(folder)).fetch(urls, expected, retries=8) == DATA


def is_kept(job, expected, size):
    """Whether `size` bytes have come and, if it takes a record to trust them, most are recorded."""
    has_come = job.partial.exists() and job.partial.stat().st_size == size
    return has_come and (expected.sha256 or read_state(job.work).flushed > size // 2)


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


class TestMirrorsAndRetries:
    def test_bad_mirrors_fall_to_the_next_without_a_wait(self, job, server, waits):
        with dead_address() as dead:
            bad = [dead, server.url("gone"), server.serve("old", OTHER), server.serve("p", PAGE)]
            result = job.run([*bad, server.serve("scan", DATA), server.url("spare")], PINNED)
        assert result.url == server.url("scan")
        assert [request.path for request in server.requests] == ["/gone", "/old", "/p", "/scan"]
        assert not waits

    def test_the_final_error_gives_each_mirrors_cause(self, job, server):
        with dead_address() as dead:
            message = job.fail([dead, server.url("gone"), server.serve("old", OTHER)], PINNED)
        assert f"{dead}: no answer: Connection refused" in message
        assert f"{server.url('gone')}: HTTP 404" in message
        assert f"{server.url('old')}: wrong sha256" in message

    def test_a_good_mirror_is_not_blamed_for_anothers_bytes(self, job, server, second):
        busy = Fault(status=503)
        bad = server.serve("scan", OTHER, Fault(status=404), first=[CUT, busy, CUT])
        good = second.serve("scan", DATA, first=[Fault(), CUT, busy])
        assert job.fetch([bad, good], PINNED) == DATA

    def test_waits_double_up_to_a_minute(self, job, server, waits):
        assert "HTTP 503" in job.fail(server.serve("scan", DATA, Fault(status=503)), retries=8)
        assert waits == [1, 2, 4, 8, 16, 32, 60, 60]

    @pytest.mark.parametrize(
        ("value", "wait_s"),
        [
            ("17", 17),
            ("86400", 300),
            ("Sun, 06 Nov 1994 08:50:07 GMT", 30),
            ("Sun Nov  6 08:50:07 1994", 30),
            ("Sun, 06 Nov 1994 07:00:00 GMT", 1),
            ("soon", 1),
        ],
    )
    def test_retry_after_is_obeyed_up_to_five_minutes(self, job, server, waits, value, wait_s):
        headers = {"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}
        job.run(server.serve("scan", DATA, first=[Fault(status=429, headers=headers)]))
        assert waits == [wait_s]

    @pytest.mark.parametrize(
        ("status", "headers", "wait_s"),
        [
            (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
            (429, {"RateLimit": '"day";r=9;t=200, "a,b;t=3"; t=20; r=0, "second";r=0;t=2'}, 20),
            (429, {"RateLimit": '"api";r=0;t=86400'}, 300),
            (429, {"RateLimit": '"api";r=0;t=55', "Retry-After": "7"}, 7),
            (429, {"RateLimit": "soon"}, 1),
            (503, {"RateLimit": '"api";r=400;t=55'}, 1),
        ],
    )
    def test_a_429_waits_until_its_quota_resets(self, job, server, waits, status, headers, wait_s):
        job.run(server.serve("scan", DATA, first=[Fault(status=status, headers=headers)]))
        assert waits == [wait_s]

    @pytest.mark.parametrize("status", [204, 400, 401, 403, 404, 410, 416])
    def test_a_permanent_refusal_is_not_retried(self, job, server, status):
        assert f"HTTP {status}" in job.fail(server.serve("scan", DATA, Fault(status=status)))
        assert len(server.requests) == 1

    def test_attempts_that_advance_use_no_retries(self, job, server):
        assert job.fetch(server.serve("scan", DATA, Fault(cut_after=20_000)), retries=0) == DATA

    def test_advancing_restores_the_retries(self, job, server):
        url = server.serve("scan", DATA, first=[Fault(status=503), CUT] * 3)
        assert job.fetch(url, retries=1) == DATA

    def test_a_server_that_keeps_starting_over_is_given_up(self, job, server):
        faults = [replace(CUT, ranges="ignore"), CUT] * 50
        job.fail(server.serve("scan", DATA, first=faults), retries=2)
        assert len(server.requests) < 10

    def test_a_redirect_is_followed_with_its_range(self, job, server, second):
        url = server.redirect("scan", second.serve("blob", DATA, first=[CUT]))
        assert job.run(url) == Downloaded(SHA256, len(DATA), url)
        assert second.header("Range") == [None, "bytes=50000-"]

    def test_the_body_of_a_redirect_is_not_waited_for(self, job, server):
        moved = {"Location": server.serve("blob", DATA), "Content-Length": str(2**40)}
        url = server.serve("scan", b"", Fault(status=302, headers=moved, stall_after=0))
        assert job.fetch(url, retries=0) == DATA

    def test_a_redirect_loop_ends(self, job, server):
        assert "too many redirects" in job.fail(server.redirect("scan", "/scan"))

    def test_a_redirect_cannot_lead_to_a_local_file(self, job, server, tmp_path):
        (tmp_path / "private").write_bytes(DATA)
        assert "redirects to" in job.fail(server.redirect("scan", (tmp_path / "private").as_uri()))


class TestAddresses:
    def test_a_file_address_is_copied(self, job, tmp_path):
        source = tmp_path / "a scan #1"
        source.write_bytes(DATA)
        assert job.fetch([(tmp_path / "gone").as_uri(), source.as_uri()], PINNED) == DATA
        assert not job.target.samefile(source)

    def test_a_copy_continues_a_pinned_partial(self, job, server, tmp_path):
        job.interrupt(server, PINNED)
        (tmp_path / "tail").write_bytes(bytes(50_000) + DATA[50_000:])
        assert job.fetch((tmp_path / "tail").as_uri(), PINNED) == DATA

    def test_a_missing_file_and_a_folder_are_named(self, job, tmp_path):
        message = job.fail([(tmp_path / "gone").as_uri(), tmp_path.as_uri()])
        assert "No such file" in message
        assert "not a regular file" in message

    @pytest.mark.parametrize(
        ("urls", "hint"),
        [
            ([], "Give a url"),
            (["data/scan.npz"], "https://"),
            (["htps://host/scan"], "https://"),
            (["local:///data/scan"], "https://"),
            (["memory://scan"], "https://"),
            (["s3://bucket/scan::file:///data"], "https://"),
            (["s3:///scan"], "s3://bucket/"),
            (["doi://10.5281/zenodo.1/scan"], "doi:10.5281/"),
            (["doi:zenodo.1/scan"], "doi:10.5281/"),
            (["file://data/scan"], "file:///"),
            (["http://me:pass/word@127.0.0.1/scan"], "Percent-encode"),
            (["file:///data/a%00b"], "contains %00"),
            (["file:///data/a\nb"], "a line break"),
        ],
    )
    def test_a_bad_address_is_refused_with_a_fix(self, job, urls, hint):
        assert hint in job.fail(urls)


class TestSecrets:
    def test_the_token_follows_a_redirect_within_its_origin(self, job, server, tmp_path):
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
        server.serve("blob", DATA, Fault(token=TOKEN))
        assert job.fetch(server.redirect("scan", "/blob"), token_env="DATA_TOKEN") == DATA

    @pytest.mark.parametrize("route", ["mirror", "redirect"])
    def test_the_token_goes_to_no_other_origin(self, job, server, second, route):
        elsewhere = second.serve("scan", DATA, Fault(token=TOKEN))
        routes = {
            "mirror": [server.url("gone"), elsewhere],
            "redirect": [server.redirect("scan", elsewhere)],
        }
        assert "only to the first url" in job.fail(routes[route], token_env="DATA_TOKEN")
        assert server.header("Authorization") == [f"Bearer {TOKEN}"]
        assert second.header("Authorization") == [None]

    def test_the_token_does_not_follow_from_http_to_https(self):
        """requests would let it, between the default ports. Nothing is sent."""
        session = Session(read_token("DATA_TOKEN", "http://data.invalid/a", LABEL))
        reply, headers = requests.Response(), {"Authorization": f"Bearer {TOKEN}"}
        reply.request, moved = (
            requests.Request("GET", f"{scheme}://data.invalid/a", headers).prepare()
            for scheme in ("http", "https")
        )
        session.rebuild_auth(moved, reply)
        assert "Authorization" not in moved.headers

    def test_netrc_logs_in_where_a_redirect_leads_and_nowhere_else(self, job, server, tmp_path):
        (tmp_path / "netrc").write_text("machine 127.0.0.2 login me password hunter2")
        with Server("127.0.0.2") as known:
            url = server.redirect("scan", known.redirect("on", server.serve("blob", DATA)))
            assert job.fetch(url) == DATA
        assert known.header("Authorization") == ["Basic bWU6aHVudGVyMg=="]
        assert server.header("Authorization") == [None, None]

    def test_a_trailing_newline_is_not_part_of_the_token(self, job, server, monkeypatch):
        monkeypatch.setenv("DATA_TOKEN", f"{TOKEN}\r\n")
        url = server.serve("scan", DATA, Fault(token=TOKEN))
        assert job.fetch(url, token_env="DATA_TOKEN") == DATA

    @pytest.mark.parametrize("value", [None, "", f"{TOKEN}\nx", f"{TOKEN}€", f"Bearer {TOKEN}"])
    def test_an_unusable_token_is_named_but_not_shown(self, job, server, monkeypatch, value):
        monkeypatch.delenv("DATA_TOKEN")
        if value is not None:
            monkeypatch.setenv("DATA_TOKEN", value)
        message = job.fail(server.serve("scan", DATA), token_env="DATA_TOKEN")
        assert "DATA_TOKEN" in message
        assert TOKEN not in message
        assert not server.requests

    def test_a_token_put_in_place_of_its_variable_is_not_shown(self, job, server):
        assert TOKEN not in job.fail(server.serve("scan", DATA), token_env=TOKEN)

    @pytest.mark.parametrize("status", [401, 403])
    @pytest.mark.parametrize("variable", [None, "DATA_TOKEN"])
    def test_a_refusal_points_to_token_env(self, job, server, status, variable):
        url = server.serve("scan", DATA, Fault(status=status))
        assert "token_env" in job.fail(url, token_env=variable)

    @pytest.mark.parametrize("password", ["p%40ss", "p%C3%A4ss", "p€ss"])
    def test_a_password_in_the_address_logs_in(self, job, server, tmp_path, password):
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
        job.run(server.serve("scan", DATA).replace("//", f"//me:{password}@"))
        login = base64.b64encode(f"me:{unquote(password)}".encode()).decode()
        assert server.header("Authorization") == [f"Basic {login}"]

    def test_a_password_follows_redirects_only_within_its_origin(self, job, server, second):
        away = second.redirect("away", server.serve("blob", DATA))
        url = server.redirect("scan", server.redirect("moved", away))
        assert job.fetch(url.replace("//", "//me:hunter2@")) == DATA
        assert server.header("Authorization") == 3 * ["Basic bWU6aHVudGVyMg=="]
        assert second.header("Authorization") == [None]

    def test_a_malformed_header_logs_no_traceback_and_no_secret(self, job, server, caplog):
        raw = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nbad line\r\nSet-Cookie: a=s1gned\r\n\r\nx"
        assert job.fetch(server.serve("scan", b"", Fault(raw=raw))) == b"x"
        assert "Failed to parse headers" in caplog.text
        assert "s1gned" not in caplog.text
        assert "Traceback" not in caplog.text

    def test_no_secret_reaches_a_log_error_state_or_result(self, job, server, caplog):
        caplog.set_level(logging.DEBUG)
        plain = server.serve("scan", DATA, first=[CUT, Fault(status=503), Fault(status=403)])
        with dead_address() as dead:
            urls = [url.replace("//", "//me:hunter2@") + "?sig=s1gned" for url in (plain, dead)]
            seen = job.fail(urls, token_env="DATA_TOKEN", retries=1)
            seen += job.leftovers().decode("latin-1")
            result = job.run(urls, token_env="DATA_TOKEN")
        seen += repr(result) + caplog.text + job.leftovers().decode("latin-1")
        assert result.url == plain
        assert server.requests[-1].query == "sig=s1gned"
        assert [secret for secret in (TOKEN, "hunter2", "s1gned") if secret in seen] == []


class Forwarder(BaseHTTPRequestHandler):
    """A proxy for plain HTTP, which marks what it forwards and refuses tunnels."""

    def do_GET(self):
        address = urlsplit(self.path)
        upstream = http.client.HTTPConnection("127.0.0.1", address.port)
        upstream.request("GET", address.path, headers={**self.headers, "Via": "proxy"})
        with upstream.getresponse() as response:
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            shutil.copyfileobj(response, self.wfile)

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


class TestProxies:
    @pytest.fixture
    def proxy(self, monkeypatch):
        with Listener(Forwarder) as proxy:
            for name in ("http_proxy", "HTTPS_PROXY"):
                monkeypatch.setenv(name, proxy.base.replace("//", "//me:hunter2@"))
            yield proxy

    def test_the_environments_proxy_is_used(self, job, server, proxy):
        assert job.fetch(server.serve("scan", DATA, first=[CUT])) == DATA
        assert server.header("Via") == ["proxy", "proxy"]

    def test_no_proxy_holds_after_a_redirect_too(self, job, server, proxy, monkeypatch):
        monkeypatch.setenv("no_proxy", "127.0.0.2")
        with Server("127.0.0.2") as near:
            assert job.fetch(server.redirect("scan", near.serve("scan", DATA))) == DATA
        assert (server.header("Via"), near.header("Via")) == (["proxy"], [None])

    def test_a_proxys_refusal_is_named_and_not_retried(self, job, server, proxy):
        message = job.fail(server.url("scan").replace("http:", "https:"))
        assert "the proxy answered HTTP 407" in message
        assert "hunter2" not in message
        assert proxy.connections == 1

    def test_a_dead_proxy_is_blamed_rather_than_the_server(self, job, server, monkeypatch):
        with dead_address() as dead:
            monkeypatch.setenv("http_proxy", dead)
            assert "the proxy failed" in job.fail(server.serve("scan", DATA), retries=0)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
class TestTls:
    @pytest.fixture
    def secure(self, tmp_path):
        with Server(tls=certified(tmp_path, "IP:127.0.0.1")) as server:
            yield server

    def test_an_untrusted_certificate_is_not_retried(self, job, secure):
        assert "REQUESTS_CA_BUNDLE" in job.fail(secure.serve("scan", DATA))
        assert secure.connections == 1

    def test_https_resumes_with_a_sites_own_authority(self, job, secure, tmp_path, monkeypatch):
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        assert job.fetch(secure.serve("scan", DATA, first=[CUT])) == DATA
        assert secure.header("Range") == [None, "bytes=50000-"]

    def test_a_missing_bundle_is_named(self, job, secure, tmp_path, monkeypatch):
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
        assert "gone.pem" in job.fail(secure.serve("scan", DATA))
