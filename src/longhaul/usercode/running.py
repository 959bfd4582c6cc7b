"""Imports and calls the user's code."""

import importlib
import importlib.util
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, TypeVar

from longhaul.errors import LonghaulError
from longhaul.usercode.errors import reporting_errors
from longhaul.usercode.finding import import_folder, is_installed
from longhaul.usercode.packages import package_version
from longhaul.usercode.settings import UserCode, each_in, split
from longhaul.usercode.syntax import nearest, require_params
from longhaul.usercode.untracked_reads import reading_as

T = TypeVar("T")


@dataclass
class _Session:
    root: Path | None
    is_keyed: bool
    made: dict[str, Any] = field(default_factory=dict)


_active: list[_Session] = []
_cache_lock = threading.RLock()


@contextmanager
def running_from(
    root: Path | None, *, keep: bool = False, is_keyed: bool = False
) -> Iterator[None]:
    """Makes the code under `root` importable. Outside this context, no user code is imported.

    It extends `sys.path`, which child processes inherit, even under spawn. With `keep`, the modules
    stay imported afterwards. With `is_keyed`, an installed package must have the version that is in
    the task's key.
    """
    path, modules = list(sys.path), set(sys.modules)
    _active.append(_Session(root, is_keyed))
    if root:
        sys.path.insert(0, str(root))
        importlib.invalidate_caches()
    try:
        yield
    finally:
        _active.pop()
        user_modules = [
            n for n in set(sys.modules) - modules if root and _is_under(sys.modules[n], root)
        ]
        for name in () if keep else user_modules:
            del sys.modules[name]
        sys.path[:] = path


@contextmanager
def user_errors(reference: str, given: Callable[[], str] = str) -> Iterator[None]:
    """Attributes any exception or untracked read in this context to the code at `reference`."""
    with (
        reporting_errors(reference, _active[-1].root if _active else None, given),
        reading_as(reference),
    ):
        yield


@contextmanager
def backward_errors(settings: Any) -> Iterator[None]:
    """Attributes errors in the backward pass to the user's code, which built the graph."""
    try:
        yield
    except Exception as error:
        names = " with ".join(spec.reference for spec in each_in(settings))
        frames = traceback.extract_tb(error.__traceback__)
        if not names or not any(frame.name == "backward" for frame in frames):
            raise
        with user_errors(names, lambda: "That was in the backward pass."):
            raise


def once(spec: UserCode, make: Callable[[], T]) -> T:
    """Caches `make()` per settings and process. Forked workers must not share open files."""
    with _cache_lock:
        made, key = _session(spec).made, f"{os.getpid()} {spec.model_dump_json()}"
        if key not in made:
            made[key] = make()
        return made[key]  # type: ignore[no-any-return]


def load(spec: UserCode) -> Callable[..., Any]:
    root, (place, name) = _session(spec).root, split(spec.reference)
    with user_errors(spec.reference):
        before = list(sys.path)
        module = _import_file(root, place) if place.endswith(".py") else _import_module(place)
    _refuse_untracked_imports(spec, [entry for entry in sys.path if entry not in before], root)
    if _session(spec).is_keyed and not place.endswith(".py"):
        _require_version(spec, package_version(place))
    try:
        found: Callable[..., Any] = reduce(getattr, name.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise LonghaulError(
            f"{place} has no {name}. {nearest(name, public, 'Define it.')}"
        ) from None
    if not callable(found):
        raise LonghaulError(
            f"{spec.reference} is {kind_of(found)}. Name a function or a class in its place."
        )
    return found


def build(spec: UserCode, /, *arguments: Any, **offered: Any) -> Any:
    """Calls the function or class with its params, and with those of `offered` that it accepts."""
    target = load(spec)
    keywords = {n: v for n, v in offered.items() if takes(target, n)} | spec.params
    _check_call(spec, target, tuple(type(each).__name__ for each in arguments), keywords)
    with user_errors(spec.reference):
        return target(*arguments, **keywords)


def function(spec: UserCode, arguments: tuple[str, ...], *offered: str) -> Callable[..., Any]:
    """Returns the user's function with its params bound, or an instance of the user's class.

    Checks that it accepts `arguments` by position. It may also accept `offered` by keyword.
    """
    target, params = load(spec), spec.params
    if inspect.isclass(target):
        target, params = build(spec), {}
        if not callable(target):
            raise LonghaulError(f"{spec.reference} is a class with no __call__ method. Add one.")
    keywords = {name: None for name in offered if takes(target, name)} | params
    _check_call(spec, target, arguments, keywords)
    return partial(target, **params) if params else target


def takes(target: Callable[..., Any], name: str) -> bool:
    signature = _signature(target)
    return signature is not None and name in signature.parameters


def takes_any_keyword(target: Callable[..., Any]) -> bool:
    signature = _signature(target)
    return not signature or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def require_arguments(
    spec: UserCode, target: Callable[..., Any], arguments: tuple[str, ...]
) -> None:
    _check_call(spec, target, arguments, {})


def kind_of(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def _require_version(spec: UserCode, installed: str | None) -> None:
    """A job may run in a different environment from the command that planned it."""
    if installed != spec.version:
        raise LonghaulError(
            f"{spec.reference} has the version {installed or 'of NumPy or torch, or none,'} where "
            f"its job runs, and {spec.version or 'none'} in its key. Install the same in both "
            f"places, or write `version: {json.dumps(installed)}` beside its `params`."
        )


def _session(spec: UserCode) -> _Session:
    if not _active:
        raise LonghaulError(f"{spec.reference} is not among the code that this command may run.")
    return _active[-1]


def _signature(target: Callable[..., Any]) -> inspect.Signature | None:
    # nn.Module.__call__ accepts anything, so inspect forward.
    is_module = not inspect.isclass(target) and hasattr(target, "state_dict")
    try:
        return inspect.signature(getattr(target, "forward", target) if is_module else target)
    except (TypeError, ValueError):  # many compiled functions have no signature
        return None


def _check_call(
    spec: UserCode,
    target: Callable[..., Any],
    arguments: tuple[str, ...],
    keywords: Mapping[str, Any],
) -> None:
    if (signature := _signature(target)) is None:
        return
    if not takes_any_keyword(target):
        require_params(spec.reference, keywords, list(signature.parameters))
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{name}=…" for name in keywords)])
        raise LonghaulError(
            f"{spec.reference} is called with ({given}), and takes "
            f"({', '.join(signature.parameters)}): {error}. Change it, or its settings."
        ) from None


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise LonghaulError(
            f"There is no module {error.name}, in the project or where this job runs. Correct "
            f"{name}, or install it."
        ) from None


def _import_file(root: Path | None, name: str) -> ModuleType:
    assert root
    file = PurePosixPath(name)
    above = import_folder(file, root)
    if str(root / above) not in sys.path:
        sys.path.insert(0, str(root / above))
    # Prefer its path in the project as the module name, so that relative imports work.
    for top in (PurePosixPath(), above):
        words = file.relative_to(top).with_suffix("").parts
        if not any("." in word for word in words) and _resolves_to(words[0], root / top):
            return importlib.import_module(".".join(words).removesuffix(".__init__"))
    alias = f"longhaul_own_{name.encode().hex()}"
    if alias not in sys.modules or not _is_under(sys.modules[alias], root):
        spec = importlib.util.spec_from_file_location(alias, root / file)
        assert spec
        assert spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return sys.modules[alias]


def _resolves_to(word: str, folder: Path) -> bool:
    """Returns whether `import word` resolves to the module in `folder`."""
    try:
        spec = importlib.util.find_spec(word)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return bool({str(folder / word), str(folder / f"{word}.py")}.intersection(places))


def _is_under(module: ModuleType, folder: Path) -> bool:
    known = getattr(module, "__dict__", {})
    places = [known["__file__"]] if known.get("__file__") else known.get("__path__") or []
    return any(Path(os.path.abspath(place)).is_relative_to(folder) for place in places)


def _refuse_untracked_imports(spec: UserCode, added: list[str], root: Path | None) -> None:
    """Refuses modules imported by changing sys.path, which are neither keyed nor frozen."""
    folders = [Path(os.path.abspath(entry)) for entry in added]
    for name, module in list(sys.modules.items()) if folders else ():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not file or name.startswith("_") or (root and _is_under(module, root)):
            continue
        path = Path(os.path.abspath(file))
        is_reached = any(path in (f / f"{name}.py", f / name / "__init__.py") for f in folders)
        if is_reached and name != "longhaul" and not is_installed(path, name):
            raise LonghaulError(
                f"{spec.reference} imports {path} by changing sys.path, so an edit of it would go "
                "unnoticed. Put that folder on PYTHONPATH, and leave sys.path as it is."
            )
