import gzip
import random
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.fetch import mirrors
from longhaul.fetch.lists import download, pool
from longhaul.fetch.lists.download import ConnectionOptions, ListDownload
from longhaul.fetch.lists.reading import read_list
from longhaul.preemption import Paused
from tests.list_server import ListServer, numbered, packed_files
from tests.planned import Planned
from tests.preemptions import StopAt, in_attempts
from tests.server import Fault, Server, dead_address

A, B = "https://example.org/a/x.npy", "https://example.org/b/x.npy"


@pytest.fixture(autouse=True, scope="module")
def small_and_quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(download, "FILES_PER_PACK", 16)
        patch.setattr(mirrors, "FIRST_WAIT_S", 0.001)
        patch.setattr(pool, "POLL_S", 0.005)
        yield


def listed(folder, text, limit=None):
    Path(folder, "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_list(Path(folder, "list.txt"), limit, "the list")[0]


def fetch(folder, text, preemption=None, allow_missing=0, **asking):
    work = Path(folder, "work")
    work.mkdir(parents=True, exist_ok=True)
    job = ListDownload(listed(folder, text), Path(folder), work, label="it", preemption=preemption)
    job.adopt(Path(folder), work)
    return job.run(ConnectionOptions(**{"connections": 4} | asking), allow_missing)


def contents(folder):
    return list(packed_files(folder))


def project_of(folder, server, count, name="d"):
    path = folder / f"{name}.txt"
    path.write_text(server.listing(count))
    source = {"path": str(path), "list": True, "connections": 3}
    project = Planned(folder / name, {"datasets": {name: {"files": {"all": source}}}})
    project.store = folder / "store"
    project.config["store"] = str(project.store)
    return project


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\r\n{B}".encode("utf-8-sig"),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"{A}\r{B}\r",
        f"# Jos\xe9's crystals\n\n  {A} \t# the first\n\n{B}#end\n   \n".encode("latin-1"),
        f'"{A}"\n\ufeff\xa0{B}\u200b\n',
        f"{A}\n{A}\n{B}\n{A}\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    assert [each.name for each in listed(tmp_path, text)] == [A, B]
    assert [each.url for each in listed(tmp_path, text, limit=1)] == [A]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!DOCTYPE html>\n<html>", "this is an HTML page"),
        ("# nothing\n\n", "lists no address"),
        (gzip.compress(A.encode()), "is not text"),
        (f"a.npy\n{A}", r"line 1, is not an http\(s\) address: 'a.npy'"),
        (f"{A}\nfile:///data/x.npy", r"line 2, is not an http\(s\) address"),
        ("https://example.org:99999/a", r"line 1, is not an http\(s\) address"),
        (f"{A}\r\n\r\n{B} b.npy", "line 3, has more than an address"),
        (f"{A},{B}", "line 1, has more than an address"),
        (f"{A};", "line 1, has more than an address"),
        (f"{A}\xe9".encode("latin-1"), "line 1, is not UTF-8"),
    ],
)
def test_what_is_no_list_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(LonghaulError, match=f"^the list.*{message}"):
        listed(tmp_path, text)


def test_a_query_tells_addresses_apart_and_stays_secret(tmp_path):
    text = "https://me:hunter2@example.org/get?key=hunter2&id=1\nhttps://example.org/get?id=2"
    first, second = (each.name for each in listed(tmp_path, text))
    assert first != second
    assert "hunter2" not in first


def test_files_come_side_by_side_over_a_few_kept_connections_to_each_host(tmp_path):
    with ListServer(latency_s=0.02) as one, ListServer(latency_s=0.02, host="127.0.0.2") as two:
        fetch(tmp_path, one.listing(110) + two.listing(20))
    assert contents(tmp_path) == [numbered(n) for n in (*range(110), *range(20))]
    assert (one.connections, one.most_at_once, two.connections) == (4, 4, 4)
    assert not list(tmp_path.glob("work/*"))
    with tarfile.open(tmp_path / "pack-00006.tar") as pack:
        assert {"0000101-0.npy", "0000111-0.npy"} < set(pack.getnames())


def test_a_slow_host_holds_back_only_its_own_packs(tmp_path):
    with ListServer() as slow, ListServer(host="127.0.0.2") as fast, ThreadPoolExecutor(1) as job:
        slow.stall_from = 15
        done = job.submit(fetch, tmp_path, slow.listing(16) + fast.listing(16))
        deadline_s = time.monotonic() + 30
        while not (tmp_path / "pack-00001.json").exists() and time.monotonic() < deadline_s:
            time.sleep(0.005)
        packs = [path.name for path in tmp_path.glob("pack-*.tar")]
        begun = list(tmp_path.glob(".pack-00000.tar.*"))
        slow.released.set()
        done.result()
    assert (packs, len(begun)) == (["pack-00001.tar"], 1)
    assert contents(tmp_path) == 2 * [numbered(n) for n in range(16)]


def test_files_too_large_for_memory_arrive_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "IN_MEMORY_BYTES", 50_000)
    files = [random.Random(size).randbytes(size) for size in (0, 40_000, 60_000, 2_500_000)]
    with ListServer(files.__getitem__) as server:
        fetch(tmp_path, server.listing(len(files)))
    assert contents(tmp_path) == files
    assert not list(tmp_path.glob("work/*"))


@settings(max_examples=3)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 8))
def test_stops_and_faults_change_no_byte_and_repeat_no_file(stops, connections):
    with ListServer() as server, tempfile.TemporaryDirectory() as root:
        text, broken = server.listing(40), Path(root, "broken")
        expected = fetch(Path(root, "unbroken"), text)
        server.asked.clear()
        server.faults = 0.15
        packs, _ = in_attempts(
            lambda preemption: fetch(broken, text, preemption, connections=connections, retries=9),
            stops,
        )
        assert [pack.sha256 for pack in packs] == [pack.sha256 for pack in expected]
        assert server.asked.total() == 40 + server.spoilt


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_what_a_crash_has_spoilt_in_a_journal_is_fetched_again(tmp_path, damage):
    with ListServer() as server:
        server.gone = {9}
        with pytest.raises(LonghaulError):
            fetch(tmp_path, server.listing(10), connections=1)
        assert not list(tmp_path.glob("*pack*"))
        (journal,) = tmp_path.glob("work/*.journal")
        kept = journal.read_bytes()[:-50]
        journal.write_bytes(kept + bytes(4096) if damage == "zeroed" else kept)
        server.gone = set()
        server.asked.clear()
        fetch(tmp_path, server.listing(10))
    assert sorted(server.asked) == [8, 9]
    assert contents(tmp_path) == [numbered(n) for n in range(10)]


def test_a_stop_does_not_wait_for_a_silent_server(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "GRACE_S", 0.01)
    with ListServer() as server:
        server.stall_from = 5
        with pytest.raises(Paused):
            fetch(tmp_path, server.listing(20), StopAt(30), timeout_s=600)


def test_a_host_that_is_down_or_lacks_everything_fails_soon(tmp_path):
    with ListServer() as server:
        server.gone, server.latency_s = set(range(2000)), 0.002
        with pytest.raises(LonghaulError, match=r"still to try(.|\n)*HTTP 404(.|\n)*more$"):
            fetch(tmp_path, server.listing(2000))
        assert len(server.asked) < 500
    with dead_address() as base, pytest.raises(LonghaulError, match="Connection refused"):
        fetch(tmp_path, "".join(f"{base}/{n}\n" for n in range(2000)), retries=1)


def test_retry_after_holds_back_the_whole_host(tmp_path):
    with Server() as server:
        busy = Fault(status=429, headers={"Retry-After": "1"})
        urls = [server.serve("0", b"0", first=[busy]), server.serve("1", b"1")]
        began_s = time.monotonic()
        fetch(tmp_path, "\n".join(urls), connections=1)
    assert [request.path for request in server.requests] == ["/0", "/0", "/1"]
    assert time.monotonic() - began_s >= 1


def test_each_file_is_asked_for_with_the_netrc_login_and_earlier_cookies(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw")
    with Server() as server:
        urls = [server.serve(n, b"x", Fault(headers={"Set-Cookie": "a=1"})) for n in "01"]
        fetch(tmp_path, "\n".join(urls), connections=1)
    assert server.header("Authorization") == 2 * ["Basic bWU6cHc="]
    assert server.header("Cookie") == [None, "a=1"]


def test_pages_and_responses_of_no_length_fail_by_name(tmp_path):
    with Server() as server:
        server.serve("real", gzip.compress(b"data"), Fault(headers={"Content-Encoding": "gzip"}))
        urls = [
            server.redirect("moved", "/real"),
            server.serve("page", b"<html><body>Log in"),
            server.serve("endless", b"data", Fault(framing="close")),
        ]
        (pack,) = fetch(tmp_path, "\n".join(urls), allow_missing=2)
    assert contents(tmp_path) == [b"data"]
    assert "HTML page" in pack.files[urls[1]]
    assert "no length" in pack.files[urls[2]]


def test_a_missing_file_fails_by_name_unless_allowed_and_nothing_is_fetched_twice(tmp_path):
    with ListServer() as server:
        project, server.gone = project_of(tmp_path, server, 40), {3, 33}
        for allowed in (0, 1):
            with pytest.raises(LonghaulError, match="2 of the list's 40 files") as error:
                project.run("download", "d", {"datasets.d.allow_missing": allowed})
            assert f"{server.url(33)}: HTTP 404" in str(error.value)
        (receipt,) = project.run("download", "d", {"datasets.d.allow_missing": 2})
    assert list(receipt.facts["missing"]) == [server.url(3), server.url(33)]
    assert {n for n, count in server.asked.items() if count > 1} == server.gone


def test_a_higher_limit_or_an_edited_list_fetches_only_what_is_new(tmp_path):
    with ListServer() as server:
        project = project_of(tmp_path, server, 50)
        for limit, fetched in [(20, 20), (45, 25), (10, 0)]:
            (receipt,) = project.run("download", "d", {"datasets.d.files.all.limit": limit})
            assert (receipt.facts["files"], receipt.facts["fetched"]) == (limit, fetched)
        (tmp_path / "d.txt").write_text(f"{server.url(77)}\n{server.listing(45)}")
        (receipt,) = project.run("download", "d")
    assert set(server.asked.values()) == {1}
    (folder,) = project.store.glob(f"download/*{receipt.key[:16]}")
    assert contents(folder) == [numbered(n) for n in (77, *range(45))]
    assert sum(path.stat().st_nlink > 1 for path in project.store.rglob("*.tar")) == 2


def test_two_lists_at_once_share_a_hosts_bound(tmp_path):
    with ListServer(latency_s=0.01) as server, ThreadPoolExecutor(2) as jobs:
        projects = {
            name: project_of(tmp_path, server, n, name) for name, n in [("a", 30), ("b", 40)]
        }
        list(jobs.map(lambda name: projects[name].run("download", name), projects))
    assert (server.most_at_once, server.asked.total()) == (3, 40)


def test_after_a_purge_a_list_is_held_to_its_first_download(tmp_path):
    with ListServer() as server:
        project = project_of(tmp_path, server, 20)
        project.run("download", "d")
        next(project.store.rglob("pack-00001.tar")).unlink()
        assert project.run("download", "d")[0].facts["fetched"] == 4
        next(project.store.rglob("pack-00001.tar")).unlink()
        server.content = lambda number: b"changed"
        with pytest.raises(LonghaulError, match=r"pack-00001\.tar have changed"):
            project.run("download", "d")


def test_a_lists_token_goes_only_to_the_lists_own_origin(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    with Server() as home, Server() as other:
        text = f"{home.serve('a', b'a', Fault(token='secret'))}\n{other.serve('b', b'b')}"
        source = {"url": home.serve("list", text.encode()), "list": True, "token_env": "TOKEN"}
        Planned(tmp_path, {"datasets": {"d": {"files": {"all": source}}}}).run("download", "d")
    assert other.header("Authorization") == [None]
