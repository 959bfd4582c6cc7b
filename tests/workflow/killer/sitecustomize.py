"""On PYTHONPATH, this sends kill -9 to a whole run just before a chosen rename.

KILL_AT is "stage pattern n": the n-th rename to a path that matches, in that stage's job.
"""

import fnmatch
import itertools
import os
import signal
import sys

stage, pattern, nth = os.environ["KILL_AT"].split()
matches = itertools.count(1)


def watch(event, arguments):
    is_match = event == "os.rename" and fnmatch.fnmatch(os.fspath(arguments[1]), pattern)
    # A forked job gets its arguments after this file has run.
    is_match = is_match and any(f"/{stage}/" in argument for argument in sys.orig_argv)
    if is_match and next(matches) == int(nth):
        os.killpg(0, signal.SIGKILL)


if any(argument.endswith("job.py") or f"/{stage}/" in argument for argument in sys.orig_argv):
    sys.addaudithook(watch)
