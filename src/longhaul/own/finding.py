"""Finding the files that a piece of the user's code consists of. None of them is run.

A module is sought beside the file that the config names, then in the project's folder, and then
wherever Python would find it. What is installed counts by its version, and is not followed.

In a copy, the project's files keep their paths, and all others lie as they are imported. So with
the copy and the named file's folder on `sys.path`, every import finds what it was found to mean.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import machinery, metadata
from itertools import takewhile
from pathlib import Path, PurePosixPath

from longhaul.errors import LonghaulError
from longhaul.own import syntax
from longhaul.own.settings import OwnCode, split
from longhaul.store.code import named_files

INIT = "__init__.py"
# In the order in which Python tries them.
ENDINGS = (*machinery.EXTENSION_SUFFIXES, ".py")
# import_module and __all__ may hold any text. A path would lead out of the copy.
MODULE_NAME = re.compile(r"[^./\0]+")


@dataclass(frozen=True)
class Place:
    """A file or a folder, and its name in a copy."""

    path: Path
    name: PurePosixPath = field(default_factory=PurePosixPath)

    def __truediv__(self, word: str) -> "Place":
        return Place(self.path / word, self.name / word)

    @property
    def parent(self) -> "Place":
        return Place(self.path.parent, self.name.parent)


@dataclass(frozen=True)
class Module:
    file: Place | None = None  # which a package without __init__.py lacks
    folders: Sequence[Place] = ()  # where its submodules lie


@dataclass
class Found:
    reference: str  # as the copy has it
    root: Path  # the folder that it starts in, where there is no copy
    files: dict[str, Path] = field(default_factory=dict)
    # The file that each plain `import name` means.
    modules: dict[str, Path] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)  # of the environment, that the files read
    is_installed: bool = False  # or else not to be found here


def find(own: OwnCode, project: Path) -> Found:
    place, name = split(own.reference)
    if isinstance(own.code, dict):
        raise LonghaulError("code must be a list of files, folders or patterns.")
    search = _Search(Place(Path(os.path.abspath(project))))
    if place.endswith(".py"):
        entry: Place | None = search.start_at(place)
        place = str(entry and entry.name)
    else:
        entry = search.start_in(place)
    search.follow_imports()
    if entry and entry.path.suffix == ".py":
        tree = syntax.parsed(entry.path, str(entry.name))
        syntax.require_name(tree, name.partition(".")[0], str(entry.name))
        if (known := syntax.keywords(tree, name)) is not None:
            syntax.require_params(own.reference, own.params, known)
    for called, path in named_files("code", [n for n in own.code if n[:1] != "$"], project).items():
        search.add(search.placed(path, called))
        search.follow_imports()
    root = entry.path.parents[len(entry.name.parts) - 1] if entry else project.absolute()
    return Found(f"{place}:{name}", root, search.files, search.modules, search.variables, not entry)


def is_installed(path: Path, top_name: str) -> bool:
    """Whether a module's file or folder is Python's own, or was put there by an installer."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    # As after `pip install --target`.
    tops = [each for each in (path, *path.parents) if each.name.partition(".")[0] == top_name]
    return any(
        line.startswith((f"{top.name}/", f"{top.name},"))
        for top in tops
        for distribution in metadata.distributions(path=[str(top.parent)])
        for line in (distribution.read_text("RECORD") or "").splitlines()
    )


def add_once(known: dict[str, Path], name: str, path: Path) -> None:
    if not known.setdefault(name, path).samefile(path):
        raise LonghaulError(
            f"{known[name]} and {path} would both be {name} in one job. Rename one of them."
        )


class _Search:
    def __init__(self, project: Place) -> None:
        self.files: dict[str, Path] = {}
        self.modules: dict[str, Path] = {}
        self.variables: set[str] = set()
        self._project, self._roots = project, [project]
        # Folders whose files do not go by their paths in the project.
        self._moved: list[Place] = []
        self._tops: dict[str, Module | None] = {}
        self._unread: list[Place] = []

    def start_at(self, file: str) -> Place:
        project = self._project.path
        path = Path(os.path.abspath(project / os.path.expanduser(file)))
        if not os.path.isfile(path):
            raise LonghaulError(
                f"{file} does not exist. Correct the path; a relative one starts in {project}."
            )
        above = next((p for p in path.parents if not (p / INIT).is_file()), path.parent)
        if path.is_relative_to(project):
            root = self._project
        else:
            root = Place(above)
            self._moved.append(root)
        entry = root / path.relative_to(root.path).as_posix()
        self._roots.insert(0, root / str(import_folder(entry.name, root.path)))
        folder = entry.parent
        while folder.name.parts:
            if (folder / INIT).path.is_file():
                self.add(folder / INIT)
            folder = folder.parent
        top = path.relative_to(above).parts[0].removesuffix(".py")
        if top in sys.stdlib_module_names or top == "longhaul":
            raise LonghaulError(f"{file} would hide Python's module {top}. Rename yours.")
        self.add(entry)
        return entry

    def start_in(self, dotted: str) -> Place | None:
        """None if it is installed, or not to be found here: a job's environment may have it."""
        words = dotted.split(".")
        chain = self._import(words)
        if chain and len(chain) < len(words) and chain[0].file:
            raise LonghaulError(
                f"{'.'.join(words[: len(chain)])} has no module {words[len(chain)]}. Correct the "
                "name."
            )
        return chain[-1].file if len(chain) == len(words) else None

    def placed(self, path: Path, otherwise: str) -> Place:
        for folder in self._moved:
            is_projects = path.is_relative_to(self._project.path) and not folder.name.parts
            if path.is_relative_to(folder.path) and not is_projects:
                return folder / path.relative_to(folder.path).as_posix()
        return Place(path, PurePosixPath(otherwise))

    def add(self, file: Place) -> None:
        if str(file.name) not in self.files and file.path.suffix == ".py":
            self._unread.append(file)
        add_once(self.files, str(file.name), file.path)

    def follow_imports(self) -> None:
        """From a list, since a chain of imports may be longer than Python's stack is deep."""
        while self._unread:
            file = self._unread.pop()
            tree = syntax.parsed(file.path, str(file.name))
            self.variables |= syntax.variables(tree)
            for dots, dotted in syntax.imports(tree):
                if dots > len(file.name.parts) - 1:
                    continue  # It fails when it is run, unless the code expects that.
                folder = file
                for _ in range(dots):
                    folder = folder.parent
                self._import(dotted.split("."), Module(None, [folder]) if dots else None)

    def _import(self, words: list[str], package: Module | None = None) -> list[Module]:
        """Add what importing that name would run. Gives the local modules on the way."""
        chain: list[Module] = []
        for word in takewhile(MODULE_NAME.fullmatch, words):
            if word == "*" and package:
                inits = [f / INIT for f in package.folders if (f / INIT).path.is_file()]
                for init in inits:
                    for name in syntax.exported(syntax.parsed(init.path, str(init.name))):
                        self._import([name], package)
            package = _within(package.folders, word) if package else self._top(word)
            if package is None:
                break
            if package.file:
                self.add(package.file)
            chain.append(package)
        return chain

    def _top(self, name: str) -> Module | None:
        if name in sys.stdlib_module_names or name == "longhaul":
            return None
        if name not in self._tops:
            near = _within(self._roots, name)
            self._tops[name] = module = near if near and near.file else self._far(name, near)
            if module and module.file:
                self.modules[name] = module.file.path
        return self._tops[name]

    def _far(self, name: str, near: Module | None) -> Module | None:
        """As Python finds it. A mere folder nearby yields to a real module anywhere."""
        specs = (finder.find_spec(name, None) for finder in sys.meta_path)
        spec = next(filter(None, specs), None)
        if spec is None:
            return near
        paths = [Path(os.path.abspath(each)) for each in spec.submodule_search_locations or ()]
        folders = [Place(p, PurePosixPath(name)) for p in paths if not is_installed(p, name)]
        self._moved += folders
        if not (spec.has_location and spec.origin):
            return Module(None, [*(near.folders if near else ()), *folders])
        path = Path(os.path.abspath(spec.origin))
        if is_installed(path, name) or not path.is_file():
            return None
        return Module(Place(path, PurePosixPath(name if paths else "", path.name)), folders)


def import_folder(file: PurePosixPath, root: Path) -> PurePosixPath:
    """Where a named file's imports are sought first: its folder, or that above its package."""
    return next((up for up in file.parents if not (root / up / INIT).is_file()), PurePosixPath())


def _within(folders: Sequence[Place], word: str) -> Module | None:
    portions = []
    # Unlike Path's, these tests do not raise for a name that is too long.
    for folder in folders:
        if os.path.isfile((folder / word / INIT).path):
            return Module(folder / word / INIT, [folder / word])
        for ending in ENDINGS:
            if os.path.isfile((folder / f"{word}{ending}").path):
                return Module(folder / f"{word}{ending}")
        if os.path.isdir((folder / word).path):
            portions.append(folder / word)
    return Module(None, portions) if portions else None
