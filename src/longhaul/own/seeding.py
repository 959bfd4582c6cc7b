"""Seeding the generators that a whole process shares, for code that draws from them."""

import hashlib
import random
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

_turn = threading.RLock()


def seed_of(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8], "little")


def seeded(work: Callable[[], Result], seed: int) -> Result:
    """Run `work` in its turn, with the generators seeded and torch on one thread.

    So no bit depends on another worker. All is put back afterwards.
    """
    with _turn, ExitStack() as undo:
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
    # If it has only now imported torch, that was not seeded.
    return result if _torch() is torch else seeded(work, seed)


def with_draws(work: Callable[[], Result]) -> tuple[Result, bool]:
    """The result, and whether anything has drawn from the generators meanwhile."""
    before = _states()
    return work(), _states() != before


def _torch() -> Any:
    return sys.modules.get("torch")


def _states() -> tuple[Any, ...]:
    of_numpy: Any = np.random.get_state()
    of_torch = (torch := _torch()) and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), of_numpy[1].tobytes(), of_numpy[2:], of_torch
