"""Importing and calling the user's code, from the folder that holds it."""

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
from longhaul.own.faults import reported
from longhaul.own.finding import import_folder, is_installed
from longhaul.own.packages import package_version
from longhaul.own.settings import OwnCode, each_in, split
from longhaul.own.syntax import nearest, require_params
from longhaul.own.untracked_reads import reading_as

Made = TypeVar("Made")


@dataclass
class _Running:
    root: Path | None
    is_keyed: bool
    made: dict[str, Any] = field(default_factory=dict)


_active: list[_Running] = []
_making = threading.RLock()


@contextmanager
def running_from(
    root: Path | None, *, keep: bool = False, is_keyed: bool = False
) -> Iterator[None]:
    """Let the code below `root` be run. Outside this, nothing that a setting names is imported.

    It goes by `sys.path`, which processes that the code starts inherit, under spawn too. With
    `keep`, the modules stay imported afterwards. With `is_keyed`, a package must be as planned.
    """
    path, modules = list(sys.path), set(sys.modules)
    _active.append(_Running(root, is_keyed))
    if root:
        sys.path.insert(0, str(root))
        importlib.invalidate_caches()
    try:
        yield
    finally:
        _active.pop()
        ours = [n for n in set(sys.modules) - modules if root and _lies_in(sys.modules[n], root)]
        for name in () if keep else ours:
            del sys.modules[name]
        sys.path[:] = path


@contextmanager
def faults_of(reference: str, given: Callable[[], str] = str) -> Iterator[None]:
    """A context that puts whatever is raised or read within it down to that piece of code."""
    with reported(reference, _active[-1].root if _active else None, given), reading_as(reference):
        yield


@contextmanager
def gradient_faults_of(settings: Any) -> Iterator[None]:
    """A backward pass runs outside the user's code, but fails by what that has done."""
    try:
        yield
    except Exception as error:
        names = " with ".join(own.reference for own in each_in(settings))
        frames = traceback.extract_tb(error.__traceback__)
        if not names or not any(frame.name == "backward" for frame in frames):
            raise
        with faults_of(names, lambda: "That was in the backward pass."):
            raise


def once(own: OwnCode, make: Callable[[], Made]) -> Made:
    """What `make` gave for these settings in this process. Forks must share no open file."""
    with _making:
        made, key = _running(own).made, f"{os.getpid()} {own.model_dump_json()}"
        if key not in made:
            made[key] = make()
        return made[key]  # type: ignore[no-any-return]


def load(own: OwnCode) -> Callable[..., Any]:
    root, (place, name) = _running(own).root, split(own.reference)
    with faults_of(own.reference):
        before = list(sys.path)
        module = _import_file(root, place) if place.endswith(".py") else _import_module(place)
    _refuse_strays(own, [entry for entry in sys.path if entry not in before], root)
    if _running(own).is_keyed and not place.endswith(".py"):
        _require_version(own, package_version(place))
    try:
        found: Callable[..., Any] = reduce(getattr, name.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise LonghaulError(
            f"{place} has no {name}. {nearest(name, public, 'Define it.')}"
        ) from None
    if not callable(found):
        raise LonghaulError(
            f"{own.reference} is {kind_of(found)}. Name a function or a class in its place."
        )
    return found


def build(own: OwnCode, **offered: Any) -> Any:
    """Call it with its params, and with those of `offered` that it has parameters for."""
    target = load(own)
    keywords = {n: v for n, v in offered.items() if takes(target, n)} | own.params
    _check_call(own, target, (), keywords)
    with faults_of(own.reference):
        return target(**keywords)


def function(own: OwnCode, arguments: tuple[str, ...], *offered: str) -> Callable[..., Any]:
    """A function with its params bound, or an object that a class has made of them.

    It is known to take `arguments` by position, and may take those `offered` by name.
    """
    target, params = load(own), own.params
    if inspect.isclass(target):
        target, params = build(own), {}
        if not callable(target):
            raise LonghaulError(f"{own.reference} makes nothing to call. Give it a __call__.")
    keywords = {name: None for name in offered if takes(target, name)} | params
    _check_call(own, target, arguments, keywords)
    return partial(target, **params) if params else target


def takes(target: Callable[..., Any], name: str) -> bool:
    signature = _signature(target)
    return signature is not None and name in signature.parameters


def require_arguments(own: OwnCode, target: Callable[..., Any], arguments: tuple[str, ...]) -> None:
    _check_call(own, target, arguments, {})


def kind_of(value: Any) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def _require_version(own: OwnCode, installed: str | None) -> None:
    """A job may run in another environment than the command that planned it."""
    if installed != own.version:
        raise LonghaulError(
            f"{own.reference} has the version {installed or 'of NumPy or torch, or none,'} where "
            f"its job runs, and {own.version or 'none'} in its key. Install the same in both "
            f"places, or write `version: {json.dumps(installed)}` beside its `params`."
        )


def _running(own: OwnCode) -> _Running:
    if not _active:
        raise LonghaulError(f"{own.reference} is not among the code that this command may run.")
    return _active[-1]


def _signature(target: Callable[..., Any]) -> inspect.Signature | None:
    # A torch module's own __call__ takes anything.
    is_module = not inspect.isclass(target) and hasattr(target, "state_dict")
    try:
        return inspect.signature(getattr(target, "forward", target) if is_module else target)
    except (TypeError, ValueError):  # as for much that is compiled
        return None


def _check_call(
    own: OwnCode,
    target: Callable[..., Any],
    arguments: tuple[str, ...],
    keywords: Mapping[str, Any],
) -> None:
    if (signature := _signature(target)) is None:
        return
    parameters = signature.parameters.values()
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        require_params(own.reference, keywords, list(signature.parameters))
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{name}=…" for name in keywords)])
        raise LonghaulError(
            f"{own.reference} is called with ({given}), and takes "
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
    # By its path in the project if it can be, so that its relative imports work.
    for top in (PurePosixPath(), above):
        words = file.relative_to(top).with_suffix("").parts
        if not any("." in word for word in words) and _leads_to(words[0], root / top):
            return importlib.import_module(".".join(words).removesuffix(".__init__"))
    alias = f"longhaul_own_{name.encode().hex()}"
    if alias not in sys.modules or not _lies_in(sys.modules[alias], root):
        spec = importlib.util.spec_from_file_location(alias, root / file)
        assert spec
        assert spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return sys.modules[alias]


def _leads_to(word: str, folder: Path) -> bool:
    """Whether importing that name gives what lies in the folder."""
    try:
        spec = importlib.util.find_spec(word)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return bool({str(folder / word), str(folder / f"{word}.py")}.intersection(places))


def _lies_in(module: ModuleType, folder: Path) -> bool:
    known = getattr(module, "__dict__", {})
    places = [known["__file__"]] if known.get("__file__") else known.get("__path__") or []
    return any(Path(os.path.abspath(place)).is_relative_to(folder) for place in places)


def _refuse_strays(own: OwnCode, added: list[str], root: Path | None) -> None:
    """Modules that it reached by changing sys.path are neither in the key nor frozen."""
    folders = [Path(os.path.abspath(entry)) for entry in added]
    for name, module in list(sys.modules.items()) if folders else ():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not file or name.startswith("_") or (root and _lies_in(module, root)):
            continue
        path = Path(os.path.abspath(file))
        is_reached = any(path in (f / f"{name}.py", f / name / "__init__.py") for f in folders)
        if is_reached and name != "longhaul" and not is_installed(path, name):
            raise LonghaulError(
                f"{own.reference} imports {path} by changing sys.path, so an edit of it would go "
                "unnoticed. Put that folder on PYTHONPATH, and leave sys.path as it is."
            )
