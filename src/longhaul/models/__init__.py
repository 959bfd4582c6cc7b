"""One folder for each model.

A folder has `settings`, which imports no torch, `network` with `build(settings, shapes)`, and
`inference` with `infer(request)`.
"""

import importlib
from types import ModuleType


def model_module(name: str, module: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}.{module}")
