"""doi: addresses. A proxy on loopback answers every https request itself, as each service."""

import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest

from longhaul import __version__
from tests.fetch.downloading import CUT, DATA
from tests.planned import Planned
from tests.server import Fault, Listener, Server, certified

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

HOSTS = ["doi.org", "zenodo.org", "*.figshare.com", "figshare.com", "journal.invalid"]
ZENODO, FIGSHARE = "10.5281/zenodo.7", "10.6084/m9.figshare.8.v2"


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.server.services.finish_request(self.connection, self.client_address)
        self.close_connection = True

    def log_message(self, *_):
        pass


@pytest.fixture
def services(tmp_path, monkeypatch, waits):
    tls = certified(tmp_path, *(f"DNS:{host}" for host in HOSTS))
    with Server(tls=tls) as services, Listener(Tunnel) as proxy:
        proxy.services = services
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.base)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        yield services


def publish_at_zenodo(services, names, **faults):
    services.redirect(ZENODO, "https://zenodo.org/records/7")
    services.serve("records/7", b"<html>")
    files = []
    for name in names:
        services.serve(path := f"api/records/7/files/{name}/content", DATA, first=[CUT])
        links = {"self": f"https://zenodo.org/{path}"}
        files.append({"key": name, "checksum": "md5:0", "links": links})
    services.serve("api/records/7", json.dumps({"id": 7, "files": files}).encode(), **faults)


@pytest.mark.parametrize("name", ["/raw/a scan.npz", ""])
def test_a_zenodo_file_is_looked_up_once_resumed_and_named_by_its_doi(services, tmp_path, name):
    publish_at_zenodo(services, ["raw/a scan.npz"])
    url = f"doi:{ZENODO}{name}"
    project = Planned(tmp_path / "project", {"datasets": {"d": {"files": {"a": {"url": url}}}}})
    (receipt,) = project.run("download", "d")
    assert receipt.facts == {"url": url}
    assert next(project.store.glob("download/*/content")).read_bytes() == DATA
    assert services.header("Host") == ["doi.org", *["zenodo.org"] * 4]
    assert services.header("Range")[-1] == "bytes=50000-"
    assert set(services.header("User-Agent")) == {f"longhaul/{__version__}"}


def test_a_figshare_file_is_that_of_the_dois_version(job, services, monkeypatch):
    files = [{"name": "a", "computed_md5": "0", "download_url": "https://dl.figshare.com/files/9"}]
    services.redirect(FIGSHARE, "https://figshare.com/articles/8/2")
    services.serve("articles/8/2", b"", Fault(status=202))
    services.serve("v2/articles", b'[{"id": 8}]')
    services.serve("v2/articles/8/versions/2", json.dumps({"files": files}).encode())
    services.serve("files/9", DATA)
    monkeypatch.setenv("DATA_TOKEN", "s3cret")
    assert job.fetch(f"doi:{FIGSHARE}/a", token_env="DATA_TOKEN") == DATA
    assert set(services.header("Authorization")) == {None}


def test_a_busy_api_is_waited_for(job, services, waits):
    publish_at_zenodo(services, ["a"], first=[Fault(status=429, headers={"Retry-After": "9"})])
    assert job.fetch(f"doi:{ZENODO}/a") == DATA
    assert waits == [9]


def test_what_names_no_file_is_explained_and_not_retried(job, services, waits):
    publish_at_zenodo(services, ["b", "a"])
    services.redirect("10.1000/paper", "https://journal.invalid/records/7")
    for url, cause in [
        (f"doi:{ZENODO}", "has several files. After the DOI, write / and one of 'a', 'b'."),
        (f"doi:{ZENODO}/a?token=s3cret", "has no such file"),
        ("doi:10.5281/zenodo.8/a", "looking up the DOI gave HTTP 404"),
        ("doi:10.1000/paper/a", "no record with open files at Zenodo or Figshare"),
    ]:
        assert cause in (message := job.fail(url))
        assert "s3cret" not in message
    for record in (b'{"files": []}', b'{"status": 403}', b"[]", b"<html>"):
        services.serve("api/records/7", record)
        assert "no record with open files" in job.fail(f"doi:{ZENODO}/a")
    assert not waits
