"""A job's entry point: parses its arguments, and handles failure and preemption.

Each kind of job imports only what it needs, since imports take longer than publishing a result.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from longhaul import cpus
from longhaul.cluster import setup
from longhaul.cluster.clock import TIME, Clock
from longhaul.errors import LonghaulError
from longhaul.importing import import_module
from longhaul.preemption import Paused, RankLostError
from longhaul.stages.logs import error_message, log, log_to_terminal, title_of
from longhaul.stages.publish import publish
from longhaul.store.description import ERROR_SUFFIX, PUBLISH, REPORT, read_description
from longhaul.store.logs import last_lines
from longhaul.store.redaction import without_secrets


def main(arguments: Sequence[str]) -> int:
    clock = Clock()
    clock.catch_signals()
    args = _parse(arguments)
    if args.rank is None and not (args.batch or args.setup or clock.cause):
        _run_setup(args.description, arguments)
    cpus.limit_spinning()
    if args.rank is not None:
        from longhaul.stages import worker

        return worker.main(args.description, args.rank, clock)
    log_to_terminal(args.description)
    title = title_of(args.description)
    try:
        _run(args, clock)
    except (Paused, RankLostError, KeyboardInterrupt):
        if args.batch and clock.cause != "SIGINT":
            from longhaul.stages.allocation import requeue

            return requeue()
        cause = "its allocation's end" if clock.cause == TIME else clock.cause or "a lost rank"
        _write_error(args, f"{title} was stopped by {cause}. The same command carries on.")
    except Exception as error:
        message = without_secrets(error_message(error, title))
        _write_error(args, message, quote_log=True)
        if not args.batch:
            # Print it now too: with --keep-going, the command may run on for days.
            print(f"[{title}] Failed: {message}", file=sys.stderr, flush=True)
    else:
        return 0
    return 1


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run one planned job.")
    parser.add_argument("description", type=Path, help="the job's JSON file, written by planning")
    parser.add_argument("--threads", type=int, default=1, help="per node, shared by its ranks")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument(
        "--batch", type=int, metavar="MINUTES", help="the time limit, if this is a SLURM batch job"
    )
    endings = [setup.DONE, setup.FAILED, *setup.STOPPED_BY]
    parser.add_argument(setup.OPTION, choices=endings, help="how setup ended")
    parser.add_argument("--rank", help="run as this rank of a job; `srun` reads it from SLURM")
    parser.add_argument("--log", type=Path, help="where to create a link to the task's log")
    return parser.parse_args(arguments)


def _run_setup(path: Path, arguments: Sequence[str]) -> None:
    """Do as a SLURM job's script does."""
    try:
        description = read_description(path)
    except LonghaulError:
        return  # `_run` reports it.
    if lines := setup.lines_of(description):
        setup.restart_after(lines, path, arguments)


def _run(args: argparse.Namespace, clock: Clock) -> None:
    description = read_description(args.description)
    args.log.parent.mkdir(parents=True, exist_ok=True)
    args.log.unlink(missing_ok=True)
    # With --retries, an earlier attempt may have left an error that no longer holds.
    args.description.with_suffix(ERROR_SUFFIX).unlink(missing_ok=True)
    if args.setup in setup.STOPPED_BY:
        clock.cause = args.setup
        raise Paused
    if args.setup:
        setup.report(args.setup, args.description, title_of(args.description))
    if description.stage == PUBLISH:
        publish(description)
    elif description.stage == REPORT:
        import_module("longhaul.stages.report").write_report(description)
    else:
        import_module("longhaul.stages.allocation").run_in_allocation(args, description, clock)
    description.write_output()


def _write_error(args: argparse.Namespace, message: str, *, quote_log: bool = False) -> None:
    """Write the message to a file, which the `snakemake` command prints when it ends."""
    error_file = args.description.with_suffix(ERROR_SUFFIX)
    quoted = last_lines(args.log) if quote_log else ""
    try:
        error_file.write_text(message + quoted, encoding="utf-8", errors="backslashreplace")
    except OSError:
        with suppress(OSError):
            error_file.unlink()
        log.error("%s", message)
    # The log is in the store, whose disk may be full even if the project's is not.
    with suppress(OSError), args.log.open("a", encoding="utf-8", errors="replace") as stream:
        print(f"Stopped: {message}", file=stream)
