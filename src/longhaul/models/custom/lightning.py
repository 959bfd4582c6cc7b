"""Refuses a LightningModule's hooks unless the config replaces them, since nothing calls them."""

import ast
from collections.abc import Collection, Iterator
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.usercode import syntax

# Lightning's own base class defines both hooks, as stubs.
LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning")


def refuse_unused_hooks(
    model: str, methods: Collection[str], *, has_step: bool, has_optimizer: bool
) -> None:
    fixes = {}
    if "training_step" in methods and not has_step:
        fixes["training_step"] = (
            "Set model.step to a function such as `def step(model, batch): return "
            "model.training_step((batch['input'], batch['target']), 0)`."
        )
    if "configure_optimizers" in methods and not has_optimizer:
        fixes["configure_optimizers"] = (
            "State its optimizer and scheduler under train, as in `optimizer: {name: SGD, params: "
            "{momentum: 0.9}}, lr: 0.1, schedule: constant`."
        )
    if fixes:
        raise LonghaulError(
            f"{model} has {' and '.join(fixes)}, which longhaul does not call. "
            f"{' '.join(fixes.values())} docs/training.md shows both."
        )


def methods_of(module: object) -> set[str]:
    own = (c for c in type(module).__mro__ if c.__module__.split(".")[0] not in LIGHTNING_PACKAGES)
    return {name for kind in own for name in vars(kind)}


def methods_in_source(path: Path, label: str, name: str) -> Iterator[str]:
    """For planning, which runs no code: those of the class, and of its bases in the same file."""
    wanted = {name}
    for node in reversed(syntax.parsed(path, label).body):
        if isinstance(node, ast.ClassDef) and node.name in wanted:
            wanted |= {base.id for base in node.bases if isinstance(base, ast.Name)}
            yield from (each.name for each in node.body if isinstance(each, ast.FunctionDef))
