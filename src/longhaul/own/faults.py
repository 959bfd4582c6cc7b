"""A fault in the user's code, told by their own files and lines."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.pacing import Paused, RankLostError

FRAMES_SHOWN = 8


@contextmanager
def reported(reference: str, root: Path | None, given: Callable[[], str]) -> Iterator[None]:
    """`root` holds the user's files. `given` says what the code was working on."""
    try:
        yield
    except (LonghaulError, Paused, RankLostError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        raise LonghaulError(_in_words(reference, root, given(), error)) from None


def _in_words(reference: str, root: Path | None, given: str, error: BaseException) -> str:
    frames = [
        (f"{Path(f.filename).relative_to(root)}, line {f.lineno}, in {f.name}", f.line)
        for f in traceback.extract_tb(error.__traceback__)
        if root and Path(f.filename).is_relative_to(root)
    ]
    text = str(error).replace(f"{root}/", "") if root else str(error)
    first, *rest = text.strip().splitlines() or [""]
    where = f" at {frames[-1][0]}" if frames else ""
    fault = f"{type(error).__name__}: {first}".rstrip(".: ")
    head = " ".join(
        filter(None, [f"{reference} failed{where}: {fault}.", given, _cure(error, root)])
    )
    trail = [f"  {place}\n    {line}" for place, line in frames[-FRAMES_SHOWN:]]
    return "\n".join([head, *(f"  {line}" for line in rest[:FRAMES_SHOWN]), *trail])


def _cure(error: BaseException, root: Path | None) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Install it where the job runs or, if the file is yours, name it under `code`."
    is_missing = isinstance(error, OSError) and (error.errno or errno.ENOENT) == errno.ENOENT
    if is_missing and root and str(root) in str(error):
        return "Jobs run from a copy of your code: name that file under `code`, to have it there."
    if isinstance(error, SystemExit):
        return 'Put what only a script should do under `if __name__ == "__main__":`.'
    return ""
