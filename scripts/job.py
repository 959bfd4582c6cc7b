"""Run one job: job.py PACKAGE_FOLDER DESCRIPTION --log FILE [OPTIONS].

Or fork a command's local jobs on request: job.py PACKAGE_FOLDER --serve SOCKET [MODULE ...].
"""

import gc
import importlib.util
import sys
from pathlib import Path

# Imports make many objects that never die. The collector need not go through them.
gc.disable()
# By its folder and not by sys.path, which would also bring in the libraries that lie beside it.
spec = importlib.util.spec_from_file_location("longhaul", Path(sys.argv[1], "__init__.py"))
assert spec is not None
assert spec.loader is not None
sys.modules["longhaul"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["longhaul"])

from longhaul.stages.fork_server import SERVE, serve  # noqa: E402
from longhaul.stages.main import main  # noqa: E402

gc.freeze()
gc.enable()

# A process that the user's code spawns imports this file again.
if __name__ == "__main__":
    if sys.argv[2] == SERVE:
        sys.exit(serve(int(sys.argv[3]), sys.argv[4:]))
    sys.exit(main(sys.argv[2:]))
