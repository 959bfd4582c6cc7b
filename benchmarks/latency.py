"""A list's download with 20 ms of latency a request, against one request after another."""

import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import requests

from longhaul.config.dataset import FileSettings
from longhaul.fetch.lists.download import ConnectionOptions, ListDownload
from longhaul.fetch.lists.reading import read_list
from tests.list_server import ListServer

TARGET = 10
LATENCY_S = 0.02
FILES, FILES_IN_TURN = 3000, 100
SIZES = {"1 kB": 1000, "262 kB, as the published volumes": 262_272}


def serve(size, pipe):
    """In a process of its own, so that it does not share our interpreter."""
    content = random.Random(0).randbytes(size)
    with ListServer(lambda number: content, latency_s=LATENCY_S) as server:
        pipe.send(server.listing(FILES))
        pipe.recv()


def in_turn(files, folder):
    """Over one kept connection, with no checksum and no flush."""
    with requests.Session() as session:
        for number, listed in enumerate(files[:FILES_IN_TURN]):
            (folder / str(number)).write_bytes(session.get(listed.url).content)
    return FILES_IN_TURN


def ours(files, folder):
    """With the default connections, up to the finished packs."""
    asking = ConnectionOptions(FileSettings(path="-").connections)
    ListDownload(files, folder, folder, label="list").run(asking)
    return FILES


def rate(way, listing):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "list.txt").write_text(listing)
        began = time.perf_counter()
        files, _ = read_list(Path(scratch, "list.txt"), None, "list")
        return way(files, Path(scratch)) / (time.perf_counter() - began)


def measure(name, size):
    here, there = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(size, there), daemon=True)
    server.start()
    listing = here.recv()
    rounds = [[rate(way, listing) for way in (ours, in_turn)] for _ in range(3)]
    here.send("done")
    server.join()
    fast, slow = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {fast:,.0f} files/s against {slow:.0f}, {fast / slow:.1f}× (target: {TARGET}×)")
    return fast / slow >= TARGET


if __name__ == "__main__":
    met = [measure(name, size) for name, size in SIZES.items()]
    sys.exit(not all(met))
