"""Evaluates a `python:` success condition. Usage: expression.py REQUEST ANSWER (JSON files).

It runs as a separate process, because it is the user's code and runs in the stage's folder. It
imports nothing from longhaul.
"""

import ast
import importlib
import json
import re
import reprlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

MODULES = {name: name for name in ("csv", "glob", "h5py", "json", "math", "numpy", "os", "re")}
MODULES["np"] = "numpy"
RECORDER = "__note__"


class _RecordOperands(ast.NodeTransformer):
    """Wraps each operand of a comparison, `and`, `or` or `not` in a call that records its value."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.left, *node.comparators = map(self._recorded, [node.left, *node.comparators])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        node.values = [self._recorded(value) for value in node.values]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        node.operand = self._recorded(node.operand)
        return node

    def _recorded(self, node: ast.expr) -> ast.expr:
        text = ast.Constant(ast.unparse(node))
        is_literal = not any(isinstance(part, ast.Name) for part in ast.walk(node))
        inner: ast.expr = self.visit(node)
        if is_literal or isinstance(node, ast.Compare | ast.BoolOp):
            return inner
        return ast.Call(ast.Name(RECORDER, ast.Load()), [text, inner], [])


def evaluate(text: str, names: dict[str, Any]) -> tuple[bool, str]:
    """Returns whether the condition is true, and a description of the values it saw."""
    seen, short = dict[str, str](), reprlib.Repr()
    short.maxstring = short.maxother = 80

    def record(part: str, value: Any) -> Any:
        # A failing repr, as of a huge integer, must not change the result.
        with suppress(Exception):
            is_scalar = getattr(value, "ndim", None) == 0
            seen[part] = short.repr(value.item() if is_scalar else value)
        return value

    # A metric must not shadow Python's dunder names.
    known = {"Path": Path} | {name: v for name, v in names.items() if not name.startswith("__")}
    try:
        tree = ast.parse(text, mode="eval")
        for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
            if name in MODULES:
                known[name] = importlib.import_module(MODULES[name])
        code = compile(
            ast.fix_missing_locations(_RecordOperands().visit(tree)), "the condition", "eval"
        )
        value = eval(code, known | {RECORDER: record})
        # Require a bool: a list of failures, a missing path and exit code 1 are all truthy.
        is_numpy_bool = getattr(getattr(value, "dtype", None), "kind", None) == "b"
        if not (is_numpy_bool or isinstance(value, bool | re.Match | None)):
            is_lazy = hasattr(value, "__next__") or callable(value)
            text_of_value = f"a {type(value).__name__}" if is_lazy else short.repr(value)
            return (
                False,
                f"it gives {text_of_value}, and not True or False. Compare it, or use all(…)",
            )
        passed = bool(value)
    except NameError as error:
        return False, f"{error}. It may use {', '.join(sorted({*known, *MODULES}))}"
    except (Exception, SystemExit) as error:
        return False, f"it raised {type(error).__name__}: {error}"
    values = ", ".join(f"{part} is {text_of_value}" for part, text_of_value in seen.items())
    return passed, values or f"it gives {short.repr(value)}"


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    answer = evaluate(request["expression"], request["names"])
    Path(sys.argv[2]).write_text(json.dumps(answer), encoding="utf-8")
