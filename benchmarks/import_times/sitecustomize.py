"""On PYTHONPATH, this notes in imports.jsonl when each job was importing a module."""

import json
import sys
import time
from importlib import _bootstrap
from pathlib import Path

depth = 0


def find_and_load(*arguments, real=_bootstrap._find_and_load):
    global depth
    began, depth = time.time(), depth + 1
    try:
        return real(*arguments)
    finally:
        depth -= 1
        if not depth and sys.orig_argv[3].endswith(".json"):
            with open("imports.jsonl", "a") as notes:
                print(json.dumps([Path(sys.orig_argv[3]).stem, began, time.time()]), file=notes)


if any(word.endswith("job.py") for word in sys.orig_argv):
    _bootstrap._find_and_load = find_and_load
