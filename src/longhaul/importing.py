"""Importing large libraries sooner."""

import gc
import importlib
import sys
from types import ModuleType


def imported(name: str) -> ModuleType:
    """Libraries make many objects that never die. The collector need not go through them."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
