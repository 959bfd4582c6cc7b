"""s3:// and ftp://, through their real clients, from servers on loopback."""

import hashlib
import logging
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import BaseRequestHandler
from urllib.parse import unquote, urlsplit

import paramiko
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

from longhaul.durable import file_digest
from longhaul.fetch import fsspec_source
from longhaul.fetch.lists.reading import read_list
from longhaul.preemption import Paused
from tests.fetch.downloading import DATA, PINNED, SHA256
from tests.fetch.test_decompress import FILES, read_tree, tar
from tests.list_server import packed_files
from tests.planned import Planned
from tests.preemptions import StopAt
from tests.server import Listener, Server

SCAN = "s3://bucket/raw/scan"


class S3(Listener):
    """HeadObject, GetObject, and a ListObjectsV2 that finds the folder `raw` alone."""

    def __init__(self):
        super().__init__(_S3Handler)
        self.objects, self.starts, self.signatures = {"raw/scan": DATA}, [], set()
        self.status, self.ignores_ranges, self.before_get = None, False, lambda: None


class _S3Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        server.signatures.add(self.headers["Authorization"])
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span:
            server.starts.append(int(span[1]))
            server.before_get()
        data = server.objects.get(unquote(address.path).removeprefix("/bucket/"))
        if "list-type" in address.query:
            count = int("prefix=raw%2F&" in f"{address.query}&")
            listing = f"<ListBucketResult><KeyCount>{count}</KeyCount></ListBucketResult>"
            self.reply(200, listing.encode())
        elif server.status or data is None:
            self.reply(server.status or 404, b"")
        elif span and not server.ignores_ranges:
            self.reply(206, data[int(span[1]) : int(span[2]) + 1])
        else:
            self.reply(200, data)

    do_HEAD = do_GET

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, waits):
    monkeypatch.setattr(fsspec_source, "BLOCK_BYTES", 60_000)


@pytest.fixture
def s3(monkeypatch):
    with S3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.base)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "me")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        yield server


@pytest.fixture
def ftp(tmp_path):
    """Its host and port. The user `me` has the password hunter@2."""
    (home := tmp_path / "home").mkdir()
    (home / "scan").write_bytes(DATA)

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    Handler.authorizer.add_user("me", "hunter@2", str(home))
    server, ended = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not ended.is_set():
            server.ioloop.loop(0.005, blocking=False)

    (thread := threading.Thread(target=serve)).start()
    yield f"127.0.0.1:{server.address[1]}"
    ended.set()
    thread.join()
    server.close_all()


class AfterBytes(StopAt):
    def should_stop(self, needed_s=0.0):
        return bool(self.done)


def test_an_archive_in_a_bucket_is_planned_downloaded_once_and_unpacked(s3, tmp_path):
    s3.objects["raw/all.tar"] = tar(FILES)
    files = {"all": {"url": "s3://bucket/raw/all.tar"}}
    project = Planned(tmp_path, {"datasets": {"d": {"files": files}}})
    (receipt,) = project.run("download", "d")
    project.run("decompress", "d")
    assert receipt.facts == {"url": "s3://bucket/raw/all.tar"}
    assert read_tree(next(project.store.glob("decompress/*/*/a.txt")).parent) == FILES
    assert s3.starts == [0]
    assert all("Credential=me/" in signature for signature in s3.signatures)


def test_a_public_bucket_needs_no_credentials(job, s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("DATA_TOKEN", "s3cret")
    assert job.fetch(SCAN, token_env="DATA_TOKEN") == DATA
    assert s3.signatures == {None}


@pytest.mark.parametrize(("later", "again"), [(DATA, []), (DATA[::-1], [0])], ids=["same", "new"])
def test_a_stopped_download_goes_on_unless_the_object_has_changed(job, s3, later, again):
    with pytest.raises(Paused):
        job.run(SCAN, preemption=AfterBytes())
    s3.objects["raw/scan"] = later
    assert job.fetch(SCAN) == later
    assert s3.starts == [0, *again, 60_000, 120_000, 180_000]


def test_an_object_that_is_replaced_meanwhile_is_never_spliced(job, s3):
    s3.before_get = lambda: len(s3.starts) == 2 and s3.objects.update({"raw/scan": DATA[::-1]})
    assert job.fetch(SCAN) == DATA[::-1]


def test_a_pinned_file_goes_on_from_a_bucket_where_http_broke_off(job, s3):
    with Server() as server:
        job.interrupt(server, PINNED)
        assert job.run([server.url("scan"), SCAN], PINNED).sha256 == SHA256
    assert s3.starts[0] == 50_000


def test_each_bucket_error_is_named_and_only_a_transient_one_is_retried(job, s3, waits):
    message = job.fail(["s3://bucket/gone", "s3://bucket/raw"])
    assert "s3://bucket/gone: there is no such file" in message
    assert "s3://bucket/raw: this is not a file" in message
    s3.status = 403
    assert "access is denied" in job.fail(SCAN)
    assert not waits
    s3.status, s3.ignores_ranges = None, True
    assert "a different range" in job.fail(SCAN, retries=1)
    assert waits == [1]


def test_a_reference_dataset_may_lie_in_a_bucket(s3, exported, tmp_path):
    s3.objects |= {f"d/{path.name}": path.read_bytes() for path in exported.iterdir()}
    project = Planned(tmp_path, {"datasets": {"d": {"reference": {"url": "s3://bucket/d"}}}})
    *_, receipt = project.run("download", "d")
    assert receipt.outputs["manifest.json"]["sha256"] == file_digest(exported / "manifest.json")


def test_a_range_of_objects_is_a_list(s3, tmp_path):
    s3.objects |= {f"raw/{n:02}.npy": bytes([n]) for n in range(3)}
    files = {"all": {"url": "s3://bucket/raw/{00..02}.npy"}}
    (project := Planned(tmp_path, {"datasets": {"d": {"files": files}}})).run("download", "d")
    (folder,) = project.store.glob("download/*")
    assert list(packed_files(folder)) == [bytes([n]) for n in range(3)]


def test_a_list_tells_apart_what_differs_before_an_at_sign_and_shows_none_of_it(tmp_path):
    lines = ["abfs://one@host/a", "abfs://two@host/a", "ftp://me:hunter2@host/a", "s3://b/a"]
    (tmp_path / "list").write_text("\n".join(lines))
    files, _ = read_list(tmp_path / "list", None, "it")
    assert [file.url for file in files] == lines
    assert not any("hunter2" in file.name for file in files)


def test_a_missing_package_is_named_by_its_extra(job, s3, monkeypatch, waits):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    assert "Install longhaul's extra `s3`" in job.fail(SCAN)
    assert not waits


def test_sftp_gives_a_password_only_to_a_server_whose_key_is_known(job, tmp_path, monkeypatch):
    key, passwords = paramiko.ECDSAKey.generate(), []

    class Refusing(BaseRequestHandler, paramiko.ServerInterface):
        def handle(self):
            with paramiko.Transport(self.request) as transport:
                transport.add_server_key(key)
                transport.start_server(server=self)
                transport.join()

        def check_auth_password(self, username, password):
            passwords.append(password)
            return paramiko.AUTH_FAILED

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with Listener(Refusing) as server:
        url = f"sftp://me:hunter%402@127.0.0.1:{(port := server.server_address[1])}/scan"
        assert "known_hosts" in job.fail(url)
        assert not passwords
        (tmp_path / ".ssh").mkdir()
        entry = f"[127.0.0.1]:{port} {key.get_name()} {key.get_base64()}\n"
        (tmp_path / ".ssh" / "known_hosts").write_text(entry)
        assert "access is denied" in job.fail(url)
    assert passwords == ["hunter@2"]


def test_ftp_logs_in_resumes_and_shows_no_password(job, ftp, caplog, waits):
    caplog.set_level(logging.DEBUG, "longhaul")
    seen = job.fail(f"ftp://me:hunter3@{ftp}/scan")
    assert "access is denied" in seen
    url = f"ftp://me:hunter%402@{ftp}/scan"
    with pytest.raises(Paused):
        job.run(url, preemption=AfterBytes())
    seen += repr(job.run(url)) + job.leftovers().decode("latin-1") + caplog.text
    assert job.target.read_bytes() == DATA
    assert "resuming at byte 60,000" in seen
    assert "hunter" not in seen
    assert not waits
