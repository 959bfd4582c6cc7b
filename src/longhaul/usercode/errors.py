"""Reports an exception in the user's code with a traceback of only the user's files."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.preemption import Paused, RankLostError

MAX_FRAMES = 8


@contextmanager
def reporting_errors(
    reference: str, root: Path | None, context: Callable[[], str]
) -> Iterator[None]:
    """Turns exceptions into a LonghaulError that points at the user's line.

    `root` is the folder of the user's files. `context` says what the code was working on.
    """
    try:
        yield
    except (LonghaulError, Paused, RankLostError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        raise LonghaulError(_format_error(reference, root, context(), error)) from None


def _format_error(reference: str, root: Path | None, context: str, error: BaseException) -> str:
    frames = [
        (f"{Path(f.filename).relative_to(root)}, line {f.lineno}, in {f.name}", f.line)
        for f in traceback.extract_tb(error.__traceback__)
        if root and Path(f.filename).is_relative_to(root)
    ]
    text = str(error).replace(f"{root}/", "") if root else str(error)
    first, *rest = text.strip().splitlines() or [""]
    where = f" at {frames[-1][0]}" if frames else ""
    summary = f"{type(error).__name__}: {first}".rstrip(".: ")
    head = " ".join(
        filter(None, [f"{reference} failed{where}: {summary}.", context, _hint(error, root)])
    )
    stack = [f"  {place}\n    {line}" for place, line in frames[-MAX_FRAMES:]]
    return "\n".join([head, *(f"  {line}" for line in rest[:MAX_FRAMES]), *stack])


def _hint(error: BaseException, root: Path | None) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Install it where the job runs or, if the file is yours, list it under `code`."
    is_missing = isinstance(error, OSError) and (error.errno or errno.ENOENT) == errno.ENOENT
    if is_missing and root and str(root) in str(error):
        return "Jobs run from a copy of your code. List that file under `code` to have it copied."
    if isinstance(error, SystemExit):
        return 'Put code that should run only in a script under `if __name__ == "__main__":`.'
    return ""
