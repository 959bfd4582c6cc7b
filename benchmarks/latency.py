"""A list's download with 20 ms of latency a request, against one request after another."""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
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
        while pipe.recv():
            pipe.send(time.process_time())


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


def rate(way, listing, cpu_s):
    """Files a second, and the cores that the client and the server keep busy meanwhile."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "list.txt").write_text(listing)
        cpu_before_s, began = cpu_s(), time.perf_counter()
        files, _ = read_list(Path(scratch, "list.txt"), None, "list")
        count = way(files, Path(scratch))
        seconds = time.perf_counter() - began
        return count / seconds, *(cpu_s() - cpu_before_s) / seconds


def measure(name, size):
    here, there = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(size, there), daemon=True)
    server.start()
    listing = here.recv()

    def cpu_s():
        here.send(True)
        return np.array([time.process_time(), here.recv()])

    rounds = [[rate(way, listing, cpu_s) for way in (ours, in_turn)] for _ in range(3)]
    here.send(False)
    server.join()
    (fast, client_cores, server_cores), (slow, *_) = np.median(rounds, axis=0)
    print(
        f"{name}: {fast:,.0f} files/s against {slow:.0f}, {fast / slow:.1f}× (target: {TARGET}×). "
        f"The download keeps {client_cores:.2f} cores busy, and the server {server_cores:.2f}"
    )
    return fast / slow >= TARGET


if __name__ == "__main__":
    met = [measure(name, size) for name, size in SIZES.items()]
    sys.exit(not all(met))
