"""Imports large libraries faster."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any


def import_module(name: str) -> ModuleType:
    """Import a module with garbage collection paused: its many objects will never be garbage."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def import_object(reference: str) -> Any:
    """The object that "module:name" stands for."""
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)
