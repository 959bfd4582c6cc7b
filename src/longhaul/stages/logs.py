"""A job's logging, and the message that users see for an exception."""

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from longhaul.errors import LonghaulError
from longhaul.progress import set_progress_folder
from longhaul.store.folders import TaskFolder
from longhaul.store.os_errors import describe_os_error

log = logging.getLogger("longhaul")


class _Terminal(logging.Handler):
    """Writes lines above a progress bar rather than through it."""

    def __init__(self, job_name: str) -> None:
        super().__init__()
        self._job_name = job_name

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "longhaul.progress" and sys.stderr.isatty():
            return
        is_warning = record.levelno >= logging.WARNING
        prefix = f"{record.levelname.capitalize()}:" if is_warning else f"[{self._job_name}]"
        # A closed terminal must not stop the job from saving.
        with suppress(OSError):
            tqdm.write(f"{prefix} {self.format(record)}", file=sys.stderr)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore OSError: a full disk is reported once, by the work that fails on it."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def title_of(description: Path) -> str:
    """A job's stage and name, as in `train star`, from the path of its description."""
    name = re.sub("-[0-9a-f]{16}$|@.*", "", description.stem)
    return f"{description.parent.name} {name}"


def log_to_terminal(description: Path, level: int = logging.INFO) -> None:
    log.setLevel(level)
    log.addHandler(_Terminal(title_of(description)))


def log_to_file(path: Path) -> None:
    set_progress_folder(TaskFolder(path.parent).work)
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)


def error_message(error: Exception, job_name: str) -> str:
    """The message to show the user. For an unexpected error, also log the traceback."""
    if isinstance(error, LonghaulError):
        return str(error)
    if isinstance(error, OSError):
        return describe_os_error(error, f"Writing to the store or results, for {job_name}")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return (
            f"{job_name} ran out of memory. Raise resources.mem_mb or, on a GPU, lower "
            "train.micro_batch_size or infer.batch_size."
        )
    log.error("Internal error in longhaul. Please report this:", exc_info=error)
    first_line = next(iter(str(error).splitlines()), "")
    return f"{job_name} failed with {type(error).__name__}: {first_line}"
