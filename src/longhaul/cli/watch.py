"""Stitch a scan while it is being written, and show the image and its fit on a local page."""

import argparse
import gc
import logging
import os
from pathlib import Path

from longhaul import cpus
from longhaul.cli.options import overrides_in
from longhaul.durable import file_digest
from longhaul.errors import LonghaulError
from longhaul.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a training's model.pt")
    add("scan", help="an HDF5 file, a master file or a folder of frames; it may not exist yet")
    add("--positions", metavar="FILE", help="the scan's positions, if they are not in its file")
    add("--mask", metavar="FILE", help="the detector's bad pixels, if they are not in its file")
    add("--count", type=int, metavar="N", help="end after N frames")
    add(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="end when nothing has come for so long (default: 60)",
    )
    add("--out", metavar="FOLDER", help="for the results (default: watch/ and the scan's name)")
    add("--port", type=int, help="of the page (default: 8642, or any if that is in use)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--threads", type=int, metavar="N", help="the number of cores to use (default: all)")
    add(
        "--code",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="your own step or loss, as the config names it; it will be run",
    )
    add(
        "--config",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="settings of frames, positions, mask, geometry or infer, as in positions='{unit: um}'",
    )


def run(args: argparse.Namespace) -> None:
    for name in ("count", "timeout", "threads"):
        if (value := getattr(args, name)) is not None and not value > 0:
            raise LonghaulError(f"--{name} is {value:g}. Give it a value above 0.")
    paths, config = _paths(args), overrides_in(args.config)
    folder = local_path(args.out or Path("watch", Path(os.path.abspath(paths["frames"])).stem))
    # Imported late, so that --help and the errors above do not wait for torch.
    import pandas  # noqa: F401  # Now, or the first frames would wait for it.

    from longhaul.stages.samples import give_numpy_one_thread
    from longhaul.trained import load_model
    from longhaul.training.devices import open_device
    from longhaul.watch.command import Watch, without_config_keys
    from longhaul.watch.settings import ScanSettings

    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            is_warning = record.levelno >= logging.WARNING
            return "Warning: " * is_warning + without_config_keys(record.getMessage())

    log, handler = logging.getLogger("longhaul"), logging.StreamHandler()
    handler.setFormatter(Formatter())
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    model, threads = load_model(args.model, args.code), args.threads or cpus.available()
    settings, digest = ScanSettings.of(model, paths, config), file_digest(local_path(args.model))
    device = open_device("", args.device, 0, threads, asked_by="--device")
    give_numpy_one_thread()
    gc.freeze()  # A collection of all that is imported would stall the image.
    Watch(model, digest, settings, args.count, args.timeout, device, threads).run(folder, args.port)


def _paths(args: argparse.Namespace) -> dict[str, Path]:
    given = {"frames": args.scan, "positions": args.positions or args.scan, "mask": args.mask}
    paths = {name: local_path(path) for name, path in given.items() if path is not None}
    if not paths["frames"].parent.is_dir():
        raise LonghaulError(f"{paths['frames'].parent} is not a folder. Check the scan's path.")
    if "mask" in paths and not paths["mask"].is_file():
        raise LonghaulError(f"{paths['mask']} is not a file. Check --mask.")
    return paths
