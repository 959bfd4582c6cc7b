"""A job's process: its arguments, and what it does when its work ends, fails or has to pause.

Each kind of job imports only what it needs, since copying to results/ takes less time than that.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from longhaul.cluster.clock import TIME, Clock
from longhaul.importing import imported
from longhaul.pacing import Paused, RankLostError
from longhaul.stages.logs import in_words, log, log_to_terminal, title_of
from longhaul.stages.show import show
from longhaul.store.description import FAULT_SUFFIX, thaw
from longhaul.store.logs import last_lines
from longhaul.store.redaction import without_secrets


def main(arguments: Sequence[str]) -> int:
    clock = Clock()
    clock.catch_signals()
    given = _parse(arguments)
    if given.rank is not None:
        from longhaul.stages import rank

        return rank.main(given.ticket, given.rank, clock)
    log_to_terminal(given.ticket)
    title = title_of(given.ticket)
    try:
        _run(given, clock)
    except (Paused, RankLostError, KeyboardInterrupt):
        if given.batch and clock.cause != "SIGINT":
            from longhaul.stages.serving import come_back

            return come_back()
        cause = "its allocation's end" if clock.cause == TIME else clock.cause or "a rank's death"
        _report(given, f"{title} was stopped by {cause}. The same command carries on.")
    except Exception as error:
        message = without_secrets(in_words(error, title))
        _report(given, message, quote_log=True)
        if not given.batch:
            # With --keep-going, the command's last words may be days away.
            print(f"[{title}] Failed: {message}", file=sys.stderr, flush=True)
    else:
        return 0
    return 1


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run the job behind a ticket.")
    parser.add_argument("ticket", type=Path, help="its frozen description lies beside it")
    parser.add_argument("--threads", type=int, default=1, help="for all ranks of a node together")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--batch", type=int, metavar="MINUTES", help="the SLURM job is this one's")
    parser.add_argument("--rank", help="be this one rank of a job; `srun` if SLURM says which")
    parser.add_argument("--log", type=Path, help="becomes a link to the task's log")
    return parser.parse_args(arguments)


def _run(given: argparse.Namespace, clock: Clock) -> None:
    description = thaw(given.ticket.with_suffix(".json"))
    if description.stage == "show":
        show(description)
    elif description.stage == "report":
        imported("longhaul.stages.report").write_report(description)
    else:
        imported("longhaul.stages.serving").serve(given, description, clock)


def _report(given: argparse.Namespace, message: str, *, quote_log: bool = False) -> None:
    """Leave the message for the command to show last, and once, wherever the job ran."""
    fault = given.ticket.with_suffix(FAULT_SUFFIX)
    quoted = last_lines(given.log) if quote_log else ""
    try:
        fault.write_text(message + quoted, encoding="utf-8", errors="backslashreplace")
    except OSError:
        with suppress(OSError):
            fault.unlink()
        log.error("%s", message)
    # The log lies in the store, which may be full while the project has room.
    with suppress(OSError), given.log.open("a", encoding="utf-8", errors="replace") as stream:
        print(f"Stopped: {message}", file=stream)
