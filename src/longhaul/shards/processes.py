"""Sets up worker processes that read a user's dataset."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import threading

import numpy as np


def init_worker_process() -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent does."""
    # The destructors of the parent's garbage may wait for threads that a fork leaves behind.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Torch's threads do not survive a fork, and waiting for them would hang.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def seed_global_generators(seed: int) -> None:
    """Seed Python, NumPy and torch. Otherwise forked workers would all draw the same numbers."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
