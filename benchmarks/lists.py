"""Lists of files at full size, for `make acceptance`. Only loopback is ever asked for a file."""

import shutil
import statistics
import time
from functools import cache

import yaml

from benchmarks.measuring import measured, report
from tests import volumes
from tests.list_server import ListServer, numbered, packed_files, through_kills
from tests.project import REAL_DATA, REPOSITORY, Project

NAME = "autophasenn_published"
EXAMPLE = f"config/examples/{NAME}.yaml"
OFFLINE = {"PYTHONPATH": str(REPOSITORY / "tests" / "offline")}
FILES = 54_000
ROUNDS = 9


def dry_runs(project, cases):
    """Each against an empty Snakefile, in turns. Any use of the network ends the run."""
    empty = Project(project.folder / "empty")
    empty.folder.mkdir()
    (empty.folder / "Snakefile").touch()
    ways = {"empty": (empty, (), {})} | {name: (project, *case) for name, case in cases.items()}
    seconds, jobs, met = {name: [] for name in ways}, {}, []
    for _ in range(ROUNDS):
        for name, (where, targets, options) in ways.items():
            began = time.perf_counter()
            jobs[name] = len(where.run("-n", *targets, env=OFFLINE, **options).jobs)
            seconds[name].append(time.perf_counter() - began)
    for name in cases:
        ratio = statistics.median(seconds[name]) / statistics.median(seconds["empty"])
        met += [
            report(f"dry run, {name}", f"{ratio:.2f}× an empty Snakefile", "2×", ratio <= 2),
            report("its jobs", jobs[name], "under 100", jobs[name] < 100),
        ]
    return met


def list_plan(project):
    """The published list of 54,028 lines. Its addresses are only planned."""
    local = {f"datasets.{NAME}.files.volumes.path": str(REAL_DATA / "autophasenn/aicdi_data.txt")}
    cases = {
        "the list not yet fetched": ([f"infer_{NAME}"], {"files": [EXAMPLE]}),
        "the list at hand": ([f"infer_{NAME}"], {"files": [EXAMPLE], "over": local}),
    }
    return dry_runs(project, cases)


def list_kills(project):
    with ListServer(faults=0.01) as server:
        (project.folder / "list.txt").write_text(server.listing(FILES))
        dataset = {
            "files": {"all": {"path": "list.txt", "list": True}},
            "fields": {"diffraction": {"file": "all", "members": "*"}},
        }
        (project.folder / "config/config.yaml").write_text(
            yaml.safe_dump({"datasets": {"d": dataset}})
        )
        began = time.perf_counter()
        finished, again = through_kills(project, server, "download_d", [FILES // 3, 2 * FILES // 3])
    report("seconds", f"{time.perf_counter() - began:.0f}")
    report("finished at each kill -9", finished)
    report("requests", f"{server.asked.total():,}, of which {server.spoilt} failed or were cut")
    report(
        "connections", f"{server.connections}, with at most {server.most_at_once} requests at once"
    )
    report("files in the store", sum(path.is_file() for path in project.store.rglob("*")))
    is_whole = list(packed_files(project.task("download"))) == list(map(numbered, range(FILES)))
    return [
        report(f"all {FILES:,} files whole, and in order", is_whole, "True", is_whole),
        report("finished files asked for again", len(again), "0", not again),
        *dry_runs(project, {"every file fetched": (["prepare_d"], {})}),
    ]


def list_memory(project):
    """From the list to the shards, by the shipped example. It needs 18 GB of disk."""
    volume = cache(lambda number: volumes.saved(volumes.diffraction(number)))
    peaks = {}
    with ListServer(lambda number: volume(number % 50)) as server:
        (project.folder / "list.txt").write_text(server.listing(5000))
        for count in (500, 5000):
            source = {"path": "list.txt", "sha256": None, "limit": count}
            # Two parts at the least, so that both runs keep both workers busy.
            over = {"files": {"volumes": source}, "samples_per_part": 250, "workers": 2}
            options = {"files": [EXAMPLE], "over": {f"datasets.{NAME}": over}}
            _, peaks[count] = measured(project, f"shard_{NAME}", **options)
            stages = {receipt["stage"]: receipt["run"]["seconds"] for receipt in project.receipts()}
            report(
                f"{count:,} volumes", f"{peaks[count] / 1e6:.0f} MB at the peak; seconds {stages}"
            )
            shutil.rmtree(project.store)
    ratio = peaks[5000] / peaks[500]
    return [report("memory for ten times the volumes", f"{ratio:.2f}×", "under 1.1×", ratio < 1.1)]


RUNS = (list_plan, list_kills, list_memory)
