"""Export a trained model as one ONNX file, with the steps that prepare its frames."""

import argparse
import importlib.util
import os
import sys
import warnings
from pathlib import Path

from longhaul.durable import replacing
from longhaul.errors import LonghaulError
from longhaul.paths import local_path

LIBRARIES = ("onnx", "onnxscript")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.pt or a last.pt")
    parser.add_argument(
        "output", type=Path, nargs="?", help="by default the model's path, ending in .onnx"
    )
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="your own model's code, as the config names it; it will be run",
    )
    parser.add_argument(
        "--allow-edited",
        action="store_true",
        help="export even if that code has changed since training",
    )


def run(args: argparse.Namespace) -> None:
    source: Path = args.model
    if not source.is_file():
        fault = "is not a file" if source.exists() else "does not exist"
        raise LonghaulError(f"{source} {fault}. Name a training's results/EXPERIMENT/model.pt.")
    target: Path = local_path(args.output or source.with_suffix(".onnx"))
    _check_output_path(target, source)
    _require_libraries(source)
    # Imported late, so that --help and the errors above do not wait for torch.
    from longhaul.cli.exporting.file import exported, is_an_export

    if os.path.lexists(target) and not is_an_export(target):
        raise _unwritable(target, "a file that longhaul did not make has that name")
    with warnings.catch_warnings(record=True) as warned:
        content, summary = exported(source, args.code, allow_edited=args.allow_edited)
    try:
        with replacing(target) as aside:
            aside.write_bytes(content)
    except OSError as error:
        raise _unwritable(target, error.strerror or str(error)) from None
    for warning in warned:
        print(f"Warning: {warning.message}", file=sys.stderr)
    print(f"Wrote {target}", *summary, sep="\n")


def _check_output_path(target: Path, source: Path) -> None:
    if os.path.exists(target) and not target.is_file():
        raise _unwritable(target, "it is a folder or a device")
    if os.path.exists(target) and target.samefile(source):
        raise _unwritable(target, "it is the model itself")
    if target.suffix == ".pt":
        raise _unwritable(target, "a name that ends in .pt is for a trained model")


def _unwritable(target: Path, cause: str) -> LonghaulError:
    return LonghaulError(f"{target} cannot be written: {cause}. Name another file after the model.")


def _require_libraries(source: Path) -> None:
    if missing := [name for name in LIBRARIES if not importlib.util.find_spec(name)]:
        raise LonghaulError(
            f"Exporting {source} needs longhaul's extra `onnx`, and {missing[0]} is not there. "
            f"Install it: {sys.executable} -m pip install {' '.join(LIBRARIES)}"
        )
