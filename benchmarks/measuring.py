"""What the runs at full size share."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.processes import descendants
from tests.project import REPOSITORY, finish

KEPT = REPOSITORY / "results" / "acceptance"


def report(name, value, target="", met=True):
    wanted = f" (target: {target})" if target else ""
    print(f"  {name}: {value}{wanted}{' MISSED' * (not met)}", flush=True)
    return met


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def picked(runs, description):
    """The functions that the command line names, or else all, each with a scratch folder."""
    by_name = {run.__name__: run for run in runs}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="|".join(by_name))
    for name in parser.parse_args().names or by_name:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            yield by_name[name], Path(scratch)


def apart(work, *arguments):
    """In a new interpreter: how we tune torch and malloc holds for a whole process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def measured(project, *arguments, **options):
    """Seconds, and the peak of the summed resident bytes of Snakemake and all its jobs."""
    began, peak = time.perf_counter(), 0
    process = project.start(*arguments, **options)
    with ThreadPoolExecutor(1) as reader:
        run = reader.submit(finish, process, 3600)
        while not run.done():
            with suppress(psutil.Error):
                tree = map(psutil.Process, [process.pid, *descendants(process.pid)])
                peak = max(peak, sum(p.memory_info().rss for p in tree))
            time.sleep(0.1)
    if run.result().code:
        sys.exit(run.result().output)
    return time.perf_counter() - began, peak
