"""A loopback server of numbered files, over kept connections, with latency and faults."""

import random
import signal
import tarfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from longhaul.fetch.lists.journal import JOURNAL_PATTERN, read_journal
from longhaul.fetch.lists.packs import INDEX_PATTERN, read_pack
from tests.project import finish, kill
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
        number = _number(self.path)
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


def finished_files(store):
    """The numbers of the files that the store holds whole, in packs or in journals."""
    names = set()
    for pack in filter(None, map(read_pack, store.glob(f"download/*/{INDEX_PATTERN}"))):
        names |= set(pack.files)
    for journal in store.glob(f"download/*/work/{JOURNAL_PATTERN}"):
        names |= {name for name, _ in read_journal(journal, _Everything())}
    return set(map(_number, names))


def through_kills(project, server, target, moments):
    """Run with a kill -9 once that many files have been asked for, for each, and then to the end.

    Returns how many files each kill found finished, and those of them that were asked for again.
    """
    finished, asked_by_then = [], {}
    for moment in moments:
        process = project.start(target)
        with ThreadPoolExecutor(1) as reader:
            run = reader.submit(finish, process)
            while len(server.asked) < moment and not run.done():
                time.sleep(0.002)
            kill(process)
        assert run.result().code == -signal.SIGKILL, run.result().output
        numbers = finished_files(project.store)
        finished.append(len(numbers))
        asked_by_then = {number: server.asked[number] for number in numbers} | asked_by_then
    project.run(target)
    return finished, [n for n, count in asked_by_then.items() if server.asked[n] > count]


def packed_files(folder):
    """As any tar program reads them."""
    for path in sorted(Path(folder).glob("pack-*.tar")):
        with tarfile.open(path) as pack:
            yield from (pack.extractfile(member).read() for member in pack)


class _Everything:
    def __contains__(self, name):
        return True


def _number(address):
    hundreds, rest = map(int, address.removesuffix(".npy").split("/")[-2:])
    return 100 * hundreds + rest
