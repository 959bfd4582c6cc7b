"""A loopback server of numbered files, over kept connections, with latency and faults."""

import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler

from tests.server import Listener


def numbered(number):
    return random.Random(number).randbytes(200 + number % 1500)


class ListServer(Listener):
    """Serves `content(n)` as /<n // 100>/<n % 100>.npy, so that many addresses end alike.

    A share `faults` of the requests get a 503, half a body, or a closed connection.
    """

    request_queue_size = 128

    def __init__(self, content=numbered, *, latency_s=0.0, faults=0.0, host="127.0.0.1"):
        super().__init__(_Handler, host)
        self.content, self.latency_s, self.faults = content, latency_s, faults
        self.asked, self.spoilt = Counter(), 0
        self.gone = set()  # these are a 404
        self.stall_from = None  # from this number on, requests wait for `released`
        self.released = threading.Event()
        self.at_once = self.most_at_once = 0
        self.lock, self.random = threading.Lock(), random.Random(0)

    def url(self, number):
        return f"{self.base}/{number // 100}/{number % 100}.npy"

    def listing(self, count):
        return "".join(f"{self.url(number)}\n" for number in range(count))

    def __exit__(self, *_):
        self.released.set()
        super().__exit__()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        hundreds, rest = map(int, self.path.removesuffix(".npy").split("/")[1:])
        number = 100 * hundreds + rest
        with server.lock:
            server.asked[number] += 1
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
            is_spoilt = server.random.random() < server.faults
            fault = server.random.choice(["status", "cut", "close"]) if is_spoilt else None
            server.spoilt += is_spoilt
        if server.stall_from is not None and number >= server.stall_from:
            server.released.wait()
        time.sleep(server.latency_s)
        status = 404 if number in server.gone else 503 if fault == "status" else 200
        body = server.content(number) if status == 200 else b""
        head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        with server.lock:
            server.at_once -= 1
        self.close_connection = fault in ("cut", "close")
        if fault != "close":
            self.wfile.write(head + (body[: len(body) // 2] if fault == "cut" else body))
