"""`longhaul watch` beside another process that replays the measured star at 2,000 frames/s.

Both share the machine's cores, with this process, which asks for the status and the images as an
open page does. The lag is the age of the oldest frame that is due but not in the page's image.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import real_scans
from benchmarks.measuring import report
from tests import watching
from tests.replay import WRITERS

RATE, SECONDS, MAX_LAG_S = 2000, 60, 1.0
PAGE_EVERY_S = 0.2
# Memory is flat if it grows by less than this after the first sixth of the scan.
FLAT_MB = 50
# With --tiles, each repeat of the star lies this far from the last, in rows of so many.
TILE_PX, TILES_ACROSS = 360, 16


def source_in(folder, count, tiles):
    star = watching.measured_star()
    repeats, rows = np.divmod(np.arange(count), len(star["scan"]))
    shifts = TILE_PX * np.column_stack(np.divmod(repeats, TILES_ACROSS)) * tiles
    np.savez(folder / "source.npz", data=star["data"], scan=star["scan"][rows] + shifts)
    return folder / "source.npz"


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def run(kind, model, folder, args):
    count = int(args.rate * args.seconds)
    source = source_in(folder, count, args.tiles)
    options = (*watching.arguments(kind, model, folder), "--port", 0, "--count", count)
    with (
        watching.replaying(kind, source, folder, args.rate) as writer,
        watching.watching(*options) as watch,
    ):
        processes = [psutil.Process(pid) for pid in (watch.pid, writer.pid, None)]
        watching.go(writer)
        began_s, before = float(writer.stdout.readline()), np.array([*map(cpu_s, processes)])
        samples, status = [], watching.status_at(watch.url)
        while status["frames"] < count and status["state"] in ("waiting", "running"):
            time.sleep(PAGE_EVERY_S)
            status = watching.status_at(watch.url)
            for image in status["images"]:
                watching.fetch(f"{watch.url}{image['name']}.png")
            at_s = time.time() - began_s
            lag_s = at_s - status["frames"] / args.rate
            samples.append((at_s, lag_s, processes[0].memory_info().rss / 1e6))
        cores = (np.array([*map(cpu_s, processes)]) - before) / at_s
        late_s = float(writer.stdout.readline())
        if code := args.finish and watch.wait():
            print(watch.stderr.read())
        finished_s = time.time() - began_s - at_s
    times, lags, memory = np.transpose(samples)
    settled = memory[times > args.seconds / 6]
    growth = settled.max() - settled[0]
    rate = f"{count:,} in {at_s:.1f} s, with {len(status['misfits'])} fits"
    report("frames", f"{rate}, whose median misfit is {np.median(status['misfits']):.2f}")
    report("cores used by watch, the writer and the page's client", cores.round(2).tolist())
    if args.finish:
        report("from the last frame to the checked results", f"{finished_s:.0f} s")
    lag = f"{np.median(lags):.2f} s, and at most {lags.max():.2f} s; the writer's, {late_s:.2f} s"
    used = f"{settled[0]:.0f} MB after {args.seconds / 6:.0f} s, and at most {growth:.0f} MB more"
    is_flat = growth < FLAT_MB or args.tiles
    return all(
        [
            report("lag", lag, f"under {MAX_LAG_S:g} s", lags.max() < MAX_LAG_S),
            report("resident memory", used, "" if args.tiles else "flat", is_flat),
            not code,
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="|".join(WRITERS))
    parser.add_argument("--model", type=Path, help="the star's model.pt; by default it is trained")
    parser.add_argument("--rate", type=float, default=RATE)
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--tiles", action="store_true", help="let the image grow with the scan")
    parser.add_argument("--no-finish", dest="finish", action="store_false", help="skip the results")
    args, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        if not (model := args.model):
            project = real_scans.star(Path(scratch, "project"))
            project.run(f"train_{real_scans.NAME}")
            model = project.folder / "results" / real_scans.NAME / "model.pt"
        for kind in args.kinds or WRITERS:
            print(kind, flush=True)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                met.append(run(kind, model, Path(folder), args))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
