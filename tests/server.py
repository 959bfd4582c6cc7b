"""A real HTTP server on loopback, which misbehaves on demand.

with Server() as server:
    url = server.serve("scan.npz", data, first=[Fault(stall_after=100_000)])
    child = start_download(url)
    assert server.stalled.wait(30)
    child.kill()
    ...
    assert "Range" in server.requests[-1].headers
"""

import hashlib
import re
import socket
import socketserver
import ssl
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from typing import Literal, Self
from urllib.parse import unquote, urlsplit

PIECE_BYTES = 16 << 10


@dataclass(frozen=True)
class Fault:
    """How one reply departs from a good server's. Byte counts are of that reply's body."""

    status: int | None = None  # answer with this, and no body
    headers: Mapping[str, str] = field(default_factory=dict)  # added, or replacing the usual
    body: bytes | None = None  # serve this in place of the file
    token: str | None = None  # answer 401 to a request without this bearer token
    cut_after: int | None = None  # then close the connection
    stall_after: int | None = None  # then set `stalled`, and be silent until `release()`
    bytes_per_s: float | None = None
    ranges: Literal["honour", "ignore", "refuse"] = "honour"
    range_shift: int = 0  # start this far from where the request asked
    range_limit: int | None = None  # offer at most this much of a range
    ignores_if_range: bool = False
    validator: Literal["etag", "weak etag", "date", "none"] = "etag"
    framing: Literal["length", "chunked", "close"] = "length"
    raw: bytes | None = None  # send just this, from the status line on


NO_FAULT = Fault()


@dataclass(frozen=True)
class Request:
    path: str  # with its leading slash
    query: str
    headers: Message


@dataclass
class _File:
    data: bytes
    always: Fault
    first: list[Fault]


class Listener(socketserver.ThreadingTCPServer):
    """Runs a request handler on a free loopback port, for the length of a `with` block."""

    daemon_threads = True

    def __init__(self, handler, host="127.0.0.1", tls: ssl.SSLContext | None = None) -> None:
        super().__init__((host, 0), handler)
        self.connections = 0
        self.base = f"{'https' if tls else 'http'}://{host}:{self.server_address[1]}"
        self._tls = tls

    def finish_request(self, request, client_address) -> None:
        self.connections += 1
        # Clients are killed, hang up and refuse certificates on purpose.
        with suppress(OSError):
            if self._tls:
                request = self._tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()


class Server(Listener):
    """Serves bytes at paths, and records each request. Any other path is a 404."""

    def __init__(self, host: str = "127.0.0.1", tls: ssl.SSLContext | None = None) -> None:
        super().__init__(_Handler, host, tls)
        self.requests: list[Request] = []
        self.stalled = threading.Event()
        self.released = threading.Event()
        self._files: dict[str, _File] = {}
        self._lock = threading.Lock()

    def serve(
        self, path: str, data: bytes, always: Fault = NO_FAULT, *, first: Sequence[Fault] = ()
    ) -> str:
        """Serve `data` and return its address. Each of `first` spoils one reply, in turn."""
        self._files[path.lstrip("/")] = _File(data, always, list(first))
        return self.url(path)

    def redirect(self, path: str, destination: str) -> str:
        return self.serve(path, b"", Fault(status=302, headers={"Location": destination}))

    def url(self, path: str) -> str:
        return f"{self.base}/{path.lstrip('/')}"

    def header(self, name: str) -> list[str | None]:
        """That header of each request so far."""
        return [request.headers[name] for request in self.requests]

    def release(self) -> None:
        """Let stalled and throttled replies, now and later, run at full speed."""
        self.released.set()

    def take(self, request: Request) -> tuple[bytes, Fault]:
        with self._lock:
            self.requests.append(request)
            file = self._files.get(request.path.lstrip("/"))
            if file is None:
                return b"", Fault(status=404)
            fault = file.first.pop(0) if file.first else file.always
            return file.data if fault.body is None else fault.body, fault

    def __exit__(self, *_) -> None:
        self.release()
        super().__exit__()


@contextmanager
def dead_address() -> Iterator[str]:
    """An address that refuses connections: its port is ours, and nothing listens on it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def certified(folder, *names: str) -> ssl.SSLContext:
    """For a server with these names, such as IP:127.0.0.1. Clients must trust folder/cert.pem."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN=test -addext subjectAltName={','.join(names)} -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


def _validators(data: bytes, fault: Fault) -> dict[str, str]:
    digest = hashlib.sha256(data).hexdigest()
    return {
        "etag": {"ETag": f'"{digest[:16]}"'},
        "weak etag": {"ETag": f'W/"{digest[:16]}"'},
        "date": {"Last-Modified": formatdate(int(digest[:7], 16), usegmt=True)},
        "none": {},
    }[fault.validator]


def _reply(data: bytes, fault: Fault, asked: Message) -> tuple[int, dict[str, str], bytes]:
    if fault.token and asked["Authorization"] != f"Bearer {fault.token}":
        return 401, {}, b""
    if fault.status:
        return fault.status, {}, b""
    headers = _validators(data, fault)
    wanted = re.fullmatch(r"bytes=(\d+)-", asked["Range"] or "")
    is_unchanged = fault.ignores_if_range or asked["If-Range"] in (None, *headers.values())
    if not wanted or not is_unchanged or fault.ranges == "ignore":
        return 200, headers, data
    start = max(0, int(wanted[1]) + fault.range_shift)
    if start >= len(data) or fault.ranges == "refuse":
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    part = data[start:][: fault.range_limit]
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
    if asked["If-Range"]:  # RFC 9110, 15.3.7
        headers.pop("Last-Modified", None)
    return 206, headers, part


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        data, fault = self.server.take(Request(unquote(address.path), address.query, self.headers))
        if fault.raw is not None:
            self.close_connection = True
            self.wfile.write(fault.raw)
            return
        status, headers, body = _reply(data, fault, self.headers)
        framing = {
            "length": {"Content-Length": str(len(body))},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {},
        }[fault.framing]
        usual = {"Date": self.date_time_string(), "Connection": "close"}
        self.send_response_only(status)
        for name, value in {**usual, **framing, **headers, **fault.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self._send_body(body, fault)

    def _send_body(self, body: bytes, fault: Fault) -> None:
        rest = body[: fault.cut_after]
        is_cut = len(rest) < len(body)
        if fault.stall_after is not None:
            self._send(rest[: fault.stall_after], fault)
            rest = rest[fault.stall_after :]
            self.server.stalled.set()
            self.server.released.wait()
        self._send(rest, fault)
        if fault.framing == "chunked" and not is_cut:
            self.wfile.write(b"0\r\n\r\n")

    def _send(self, data: bytes, fault: Fault) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            is_chunked = fault.framing == "chunked"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if is_chunked else piece)
            if fault.bytes_per_s:
                self.server.released.wait(len(piece) / fault.bytes_per_s)

    def log_message(self, *_) -> None:
        pass
