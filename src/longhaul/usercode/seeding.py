"""Seeds the global random generators of Python, NumPy and torch for the user's code."""

import hashlib
import random
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

_lock = threading.RLock()


def seed_of(*identity: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8], "little")


def seeded(work: Callable[[], Result], seed: int) -> Result:
    """Runs `work` under a lock, with the global generators seeded and torch on one thread.

    The result is then independent of other workers. The previous state is restored afterwards.
    """
    with _lock, ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        if torch := _torch():
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.default_generator.manual_seed(seed)
            torch.set_num_threads(1)
        result = work()
    # If `work` itself imported torch, torch was not seeded, so run it again.
    return result if _torch() is torch else seeded(work, seed)


def with_rng_check(work: Callable[[], Result]) -> tuple[Result, bool]:
    """Returns the result of `work`, and whether it consumed random numbers."""
    before = _rng_states()
    return work(), _rng_states() != before


def _torch() -> Any:
    return sys.modules.get("torch")


def _rng_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = (torch := _torch()) and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state
