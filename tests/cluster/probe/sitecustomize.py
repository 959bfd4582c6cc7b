"""On PYTHONPATH, this notes each training step in steps.txt, and obeys files in the project.

slow      holds "seconds n": each step of a process after its nth first sleeps for that long
raise     the next step raises
die       the next step sends its process kill -9
die-save  the next save does, just before its rename; once
"""

import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

STEP_NUMBERS = itertools.count()


def before_step(steps_taken):
    if Path("raise").exists():
        raise ZeroDivisionError("as the test asked")
    if Path("die").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    with suppress(FileNotFoundError, ValueError):
        seconds, after_steps = map(float, Path("slow").read_text().split())
        until = time.monotonic() + seconds * (steps_taken >= after_steps)
        while time.monotonic() < until and Path("slow").exists():
            time.sleep(0.05)


def after_step():
    where = [os.environ.get(name, "0") for name in ("RANK", "SLURMD_NODENAME")]
    with open("steps.txt", "a") as steps:
        steps.write(f"{time.time()} {os.getpid()} {os.getppid()} {' '.join(where)}\n")


def watch(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]).endswith("/checkpoint.pt"):
        with suppress(FileNotFoundError):
            os.remove("die-save")
            os.kill(os.getpid(), signal.SIGKILL)
    # The hooks are set as late as can be, so that the job starts as it would without them.
    if event == "import" and arguments[0] == "longhaul.training.loop":
        from longhaul.training.adam import Adam

        def step(optimiser, real=Adam.step):
            before_step(next(STEP_NUMBERS))
            real(optimiser)
            after_step()

        Adam.step = step


if any("/train/" in argument or argument == "--serve" for argument in sys.orig_argv):
    sys.addaudithook(watch)
