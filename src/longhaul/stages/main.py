"""A job's process: its arguments, its log, and how it reports a failure."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from longhaul.errors import LonghaulError
from longhaul.stages.runner import run_task
from longhaul.stages.show import show
from longhaul.store.description import FAULT_SUFFIX, thaw

log = logging.getLogger("longhaul")

CURES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EACCES: "Get permission, or choose another folder",
    errno.EROFS: "Choose a folder that can be written",
}


class _Terminal(logging.Handler):
    """Writes lines above a progress bar rather than through it."""

    def __init__(self, job_name: str) -> None:
        super().__init__()
        self._job_name = job_name

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "longhaul.progress" and sys.stderr.isatty():
            return
        is_trouble = record.levelno >= logging.WARNING
        prefix = f"{record.levelname.capitalize()}:" if is_trouble else f"[{self._job_name}]"
        tqdm.write(f"{prefix} {self.format(record)}", file=sys.stderr)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description="Run the job behind a ticket.")
    parser.add_argument("ticket", type=Path, help="its frozen description lies beside it")
    parser.add_argument("--log", type=Path, required=True, help="becomes a link to the task's log")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args(arguments)
    log.setLevel(logging.INFO)

    def open_log(path: Path) -> None:
        # Snakemake deletes a declared log before each attempt, so the real one lies elsewhere.
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        given.log.unlink(missing_ok=True)
        given.log.symlink_to(os.path.abspath(path))

    log.addHandler(_Terminal(f"{given.ticket.parent.name} {given.ticket.stem.rsplit('-', 1)[0]}"))
    try:
        description = thaw(given.ticket.with_suffix(".json"))
        if description.stage == "show":
            show(description)
        else:
            run_task(description, given.threads, open_log)
    except LonghaulError as error:
        _report(given.ticket, given.log, str(error))
    except OSError as error:
        cure = CURES.get(error.errno or 0, "Put that right")
        where = error.filename or f"Writing to the store or results, for {given.ticket.stem}"
        message = f"{where}: {error.strerror or error}. {cure}, and run the same command."
        _report(given.ticket, given.log, message)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command carries on from here.")
    except Exception:
        log.exception("longhaul has met a fault of its own. Please report this:")
    else:
        return 0
    return 1


def _report(ticket: Path, job_log: Path, message: str) -> None:
    """Leave the message for the command to show last, and once, wherever the job ran."""
    try:
        ticket.with_suffix(FAULT_SUFFIX).write_text(message, encoding="utf-8")
        with job_log.open("a", encoding="utf-8") as stream:
            print(f"Stopped: {message}", file=stream)
    except OSError:
        ticket.with_suffix(FAULT_SUFFIX).unlink(missing_ok=True)
        log.error("%s", message)
