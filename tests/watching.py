"""Runs `longhaul watch` beside a process that replays a scan."""

import bz2
import io
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import numpy as np

from tests.project import LONGHAUL, REAL_DATA, REPOSITORY
from tests.replay import WRITERS

PATIENCE_S = 120


def measured_star():
    """As it is in its file, but with the counts as integers."""
    packed = (REAL_DATA / "ptychography" / "siemens-star-small.npz.bz2").read_bytes()
    with np.load(io.BytesIO(bz2.decompress(packed))) as scan:
        data, positions = scan["data"][0].astype(np.uint16), scan["scan"][0].astype(float)
        return {"data": data, "scan": positions, "probe": scan["probe"]}


@contextmanager
def started(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def replaying(kind, source, folder, rate, *options):
    """It waits for `go`."""
    command = (sys.executable, "-m", "tests.replay", kind, source, folder, rate, *options)
    return started(*command, cwd=REPOSITORY)


def go(process):
    process.stdin.write("\n")


def arguments(kind, model, folder):
    """Those of `longhaul watch`, for what that writer makes in the folder."""
    writer = WRITERS[kind]
    paths = (folder / writer.SCAN, "--positions", folder / writer.POSITIONS)
    config = ("--config", "positions={array: scan}") if kind == "swmr" else ()
    return [model, *paths, *config, "--out", folder / "out"]


@contextmanager
def watching(*arguments):
    """Yields the process, once it serves its page at `url`."""
    with started(LONGHAUL, "watch", *arguments, stderr=subprocess.PIPE) as process:
        found = re.search(r"http://\S+$", process.stdout.readline().strip())
        assert found, process.stderr.read()
        process.url = found[0]
        yield process


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE_S) as response:
        return response.read()


def status_at(url):
    return json.loads(fetch(url + "status.json"))


def until(condition):
    ends_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < ends_s, "it did not happen in time"
        time.sleep(0.05)
    return value
