"""One folder for each model.

A folder has `settings`, which imports no torch, `network` with `build(settings, shapes)`, and
`inference` with `infer(request)`. `own` serves every model that is the user's.
"""

import importlib
from collections.abc import Callable
from types import ModuleType

from longhaul.own.settings import is_reference


def model_module(
    name: str, module: str, load: Callable[[str], ModuleType] = importlib.import_module
) -> ModuleType:
    folder = "own" if is_reference(name) else name
    return load(f"{__name__}.{folder}.{module}")
