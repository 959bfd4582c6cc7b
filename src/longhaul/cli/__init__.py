"""The `longhaul` command.

Each of `COMMANDS` is a module with `add_arguments(parser)` and `run(args)`.
"""

import argparse
import importlib
import io
import os
import sys

from longhaul import __version__, cpus
from longhaul.errors import LonghaulError

COMMANDS = {
    "status": "show each task as done, running, queued, failed or to do",
    "why": "say why each task has to run",
    "table": "compare the finished experiments' settings, metrics and times",
    "verify": "check stored files, and set damaged tasks aside to be made again",
    "gc": "list unreferenced tasks and files in the store, and remove them if you agree",
    "doctor": "check SLURM's answer, the store, the libraries and the GPU before you queue",
    "init": "make a project in a folder of your own",
    "inspect": "list what a file, an archive or a folder holds, and how a config reads it",
    "watch": "stitch a scan while it is being written, and show it on a local page",
    "onnx": "export a trained model as one ONNX file, for other software",
    "submit": "run a Snakemake command as a batch job, so that you can log out",
    "stop": "stop what was submitted; its jobs save first",
}


def main() -> int:
    cpus.limit_spinning()
    # A file name may contain bytes that are not valid text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="longhaul", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(sys.argv[1:2]).command
    # Import only the chosen command, so that none waits for another's libraries.
    command = importlib.import_module(f"longhaul.cli.{name}")
    subparser = argparse.ArgumentParser(
        prog=f"longhaul {name}", description=command.__doc__, allow_abbrev=False
    )
    command.add_arguments(subparser)
    if subparser.get_default("passed_on") is None:
        args = subparser.parse_args(sys.argv[2:])
    else:
        args, rest = subparser.parse_known_args(sys.argv[2:])
        args.passed_on = rest
    try:
        code: int = command.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`. Otherwise Python fails again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return code
