"""Static analysis of a Python file: its imports, definitions and environment variables."""

import ast
import difflib
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from longhaul.errors import LonghaulError

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# Parsing needs a few hundred times a file's size in memory.
MAX_SOURCE_BYTES = 4 * 2**20


def parsed(path: Path, label: str) -> ast.Module:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise LonghaulError(
                f"{label} is larger than {MAX_SOURCE_BYTES // 2**20} MiB. Move its data to "
                "another file, and list that in `code`."
            )
        with warnings.catch_warnings(action="ignore"):
            return _tree(path.read_bytes())
    except (RecursionError, MemoryError):
        raise LonghaulError(f"{label} is nested too deeply for Python. Simplify it.") from None
    except OSError as error:
        raise LonghaulError(
            f"{label} cannot be read ({error.strerror}). Check its permissions."
        ) from None
    except (SyntaxError, ValueError) as error:
        line = f", line {number}" if (number := getattr(error, "lineno", None)) else ""
        reason = getattr(error, "msg", error)
        raise LonghaulError(f"{label}{line}: {type(error).__name__}: {reason}.") from None


# A sweep plans the same files for every point. Cached by content, so that edits are seen.
@lru_cache(256)
def _tree(source: bytes) -> ast.Module:
    return ast.parse(source)


@lru_cache(256)
def imports(tree: ast.Module) -> tuple[tuple[int, str], ...]:
    """Returns each import as (leading dots, dotted name). The last part may not be a module."""
    return tuple(_imports(tree))


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{a.name}".lstrip(".")) for a in names)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield len(name) - len(name.lstrip(".")), name.lstrip(".")


@lru_cache(256)
def variables(tree: ast.Module) -> frozenset[str]:
    """Returns the environment variables that the file reads by a literal name."""
    return frozenset(_variables(tree))


def _variables(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(value=source, slice=ast.Constant(value=str(name)), ctx=ast.Load())
                | ast.Call(func=source, args=[ast.Constant(value=str(name)), *_])
                | ast.Compare(left=ast.Constant(value=str(name)), comparators=[source])
            ) if _last_names(source).endswith((".environ", ".getenv", ".environ.get")):
                yield name


def _last_names(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f".{getattr(node.value, 'attr', getattr(node.value, 'id', ''))}.{node.attr}"
    return f".{getattr(node, 'id', '')}"


def exported(tree: ast.Module) -> list[str]:
    """Returns the names in `__all__`, which `from package import *` imports as submodules."""
    return [
        node.value
        for statement in tree.body
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
        and "__all__" in _bound_names(statement)
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value != "*"
    ]


@lru_cache(256)
def require_name(tree: ast.Module, name: str, label: str) -> None:
    """Raises if the file certainly does not define `name`."""
    bound = set(_bound_names(tree))
    calls = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if not (bound & {name, "*", "__getattr__"} or calls & {"globals", "exec"}):
        defined = [node.name for node in tree.body if isinstance(node, Definition)]
        raise LonghaulError(f"{label} has no {name}. {nearest(name, defined, 'Define it there.')}")


def keywords(tree: ast.Module, name: str) -> list[str] | None:
    """Returns the parameter names of a function or class, or None if only running it would tell."""
    found = [node for node in tree.body if isinstance(node, Definition) and node.name == name]
    if len(found) != 1 or found[0].decorator_list or list(_bound_names(tree)).count(name) > 1:
        return None
    node = found[0]
    if isinstance(node, ast.ClassDef):
        inside = keywords(ast.Module(node.body, []), "__init__")
        return inside[1:] if inside and not node.keywords else None
    return None if node.args.kwarg else [a.arg for a in (*node.args.args, *node.args.kwonlyargs)]


def require_params(reference: str, given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            hint = nearest(name, known, "Remove it from params.")
            raise LonghaulError(f"{reference} takes no parameter {name}. {hint}")


def nearest(word: str, known: list[str], fallback: str) -> str:
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]}?"
    return f"It has {', '.join(known[:10])}." if known else fallback


def _bound_names(node: ast.AST) -> Iterator[str]:
    """Yields the names that a statement binds in its own scope."""
    left = list(ast.iter_child_nodes(node))
    while left:
        if isinstance(child := left.pop(), Definition):
            yield child.name
            yield from (n for g in ast.walk(child) if isinstance(g, ast.Global) for n in g.names)
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            left += ast.iter_child_nodes(child)
