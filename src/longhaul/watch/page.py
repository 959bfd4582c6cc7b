"""Serves the page that shows a scan's progress, on loopback and behind a token."""

import io
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from socketserver import TCPServer
from typing import Any

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.models.resumable_batches import Arrays
from longhaul.report.figure import STYLES

DEFAULT_PORT = 8642
TOKEN_FILE = "~/.local/state/longhaul/watch_token"
FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
POLICY = "default-src 'self'; img-src 'self' data:; style-src 'unsafe-inline'"
# An open page gets this long to fetch the last status.
LINGER_S = 1.5
# A colour for each level, and the last for pixels that were not scanned.
LEVELS = 255


@dataclass
class Pictures:
    """Images by quantity. They are drawn only if a page asks."""

    images: Arrays = field(default_factory=dict)
    _drawn: dict[str, bytes] = field(default_factory=dict)

    @cached_property
    def ranges(self) -> dict[str, list[float]]:
        known = {name: image[np.isfinite(image)] for name, image in self.images.items()}
        return {
            name: np.percentile(values[:: len(values) // 10_000 + 1], (0.5, 99.5)).tolist()
            for name, values in known.items()
            if len(values)
        }

    def png(self, name: str) -> bytes:
        if name not in self._drawn:
            (low, high), values = self.ranges[name], self.images[name]
            levels = ((values - low) * ((LEVELS - 1) / (high - low or 1))).clip(0, LEVELS - 1)
            image = Image.fromarray(np.nan_to_num(levels, nan=LEVELS).astype(np.uint8))
            image.putpalette(_colours(name, LEVELS).tobytes() + bytes(3))
            image.save(content := io.BytesIO(), "png", compress_level=1, transparency=LEVELS)
            self._drawn[name] = content.getvalue()
        return self._drawn[name]

    def described(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "label": STYLES[name][1] if name in STYLES else name,
                "range": ends,
                "colours": [f"#{each.tobytes().hex()}" for each in _colours(name, 9)],
            }
            for name, ends in self.ranges.items()
        ]


def _colours(name: str, count: int) -> NDArray[np.uint8]:
    colours = colormaps[STYLES[name][0] if name in STYLES else "gray"]
    return np.asarray(colours(np.linspace(0, 1, count), bytes=True)[:, :3])


def _token() -> str:
    """Keeps the machine's other users out. It is saved, so that an open page outlives a scan."""
    path, token = Path(TOKEN_FILE).expanduser(), secrets.token_hex(16)
    with suppress(OSError):  # With no home to write to, each scan has its own token.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            if saved := file.read().strip():
                return saved
            file.write(token)
    return token


class Page(ThreadingHTTPServer):
    # It is replaced as a whole, so that a request sees the status that goes with the pictures.
    shown: tuple[dict[str, Any], Pictures] = ({}, Pictures())
    asked_at_s = -LINGER_S

    def __init__(self, port: int) -> None:
        self.token = _token()
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def server_bind(self) -> None:
        # HTTPServer's would look up this machine's name, which can take seconds.
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


class _Handler(BaseHTTPRequestHandler):
    server: Page
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        status, pictures = self.server.shown
        token, slash, rest = self.path.partition("?")[0][1:].partition("/")
        path = slash + rest
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the whole address that longhaul printed")
        elif path in FILES:
            name, kind = FILES[path]
            self._send(files(__package__).joinpath(name).read_bytes(), f"{kind}; charset=utf-8")
        elif path == "/status.json":
            self.server.asked_at_s = time.monotonic()
            content = json.dumps(status | {"images": pictures.described()})
            self._send(content.encode(), "application/json")
        elif (name := path[1:].removesuffix(".png")) in pictures.ranges:
            self._send(pictures.png(name), "image/png")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, content: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests come several times a second, and are not logged."""


@contextmanager
def serving(port: int | None) -> Iterator[Page]:
    """By default it keeps one port from scan to scan, so that an open page follows them."""
    try:
        page = Page(DEFAULT_PORT if port is None else port)
    except (OSError, OverflowError) as error:
        if port is not None:
            raise LonghaulError(f"--port {port} cannot be used ({error}). Pick another.") from None
        page = Page(0)
    with page:
        threading.Thread(target=page.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield page
        finally:
            if time.monotonic() - page.asked_at_s < LINGER_S:
                time.sleep(LINGER_S)
            page.shutdown()
