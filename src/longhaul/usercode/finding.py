"""Finds the source files of a user's function or class by following imports, without running them.

A module is looked up next to the file that the config names, then in the project's folder, then
wherever Python would find it. Installed packages are keyed by version, and their imports are not
followed.

Jobs run from a frozen copy of these files. In it, project files keep their relative paths and other
files are placed by module name. So with the copy and the entry file's folder on `sys.path`, every
import resolves to the file that was found here.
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
from longhaul.store.code import named_files
from longhaul.usercode import syntax
from longhaul.usercode.settings import UserCode, split

INIT = "__init__.py"
# In the order in which Python tries them.
MODULE_SUFFIXES = (*machinery.EXTENSION_SUFFIXES, ".py")
# import_module and __all__ can hold any string, and a path would escape the frozen copy.
MODULE_NAME = re.compile(r"[^./\0]+")


@dataclass(frozen=True)
class Location:
    """A file or folder on disk, and its relative name in the frozen copy."""

    path: Path
    name: PurePosixPath = field(default_factory=PurePosixPath)

    def __truediv__(self, word: str) -> "Location":
        return Location(self.path / word, self.name / word)

    @property
    def parent(self) -> "Location":
        return Location(self.path.parent, self.name.parent)


@dataclass(frozen=True)
class Module:
    file: Location | None = None  # None for a namespace package
    folders: Sequence[Location] = ()  # its submodule search path


@dataclass
class CodeFiles:
    reference: str  # with the file's name in the frozen copy
    root: Path  # the import root when running without a frozen copy
    files: dict[str, Path] = field(default_factory=dict)
    # The file that each top-level `import name` resolves to.
    modules: dict[str, Path] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)  # environment variables that it reads
    is_installed: bool = False  # also True if it was not found here


def find(settings: UserCode, project: Path) -> CodeFiles:
    place, name = split(settings.reference)
    if isinstance(settings.code, dict):
        raise LonghaulError("code must be a list of files, folders or patterns.")
    search = _Search(Location(Path(os.path.abspath(project))))
    if place.endswith(".py"):
        entry: Location | None = search.add_entry_file(place)
        place = str(entry and entry.name)
    else:
        entry = search.add_entry_module(place)
    search.follow_imports()
    if entry and entry.path.suffix == ".py":
        tree = syntax.parsed(entry.path, str(entry.name))
        syntax.require_name(tree, name.partition(".")[0], str(entry.name))
        if (known := syntax.keywords(tree, name)) is not None:
            syntax.require_params(settings.reference, settings.params, known)
    for called, path in named_files(
        "code", [n for n in settings.code if n[:1] != "$"], project
    ).items():
        search.add(search.locate(path, called))
        search.follow_imports()
    root = entry.path.parents[len(entry.name.parts) - 1] if entry else project.absolute()
    return CodeFiles(
        f"{place}:{name}", root, search.files, search.modules, search.variables, not entry
    )


def is_installed(path: Path, top_name: str) -> bool:
    """Returns whether a module is in the standard library or was installed by a package manager."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    # `pip install --target` leaves it outside site-packages.
    tops = [each for each in (path, *path.parents) if each.name.partition(".")[0] == top_name]
    return any(
        line.startswith((f"{top.name}/", f"{top.name},"))
        for top in tops
        for distribution in metadata.distributions(path=[str(top.parent)])
        for line in (distribution.read_text("RECORD") or "").splitlines()
    )


def find_spec(top_name: str) -> machinery.ModuleSpec | None:
    """Finds a top-level module. Unlike `importlib.util.find_spec`, it ignores `sys.modules`."""
    return next(filter(None, (finder.find_spec(top_name, None) for finder in sys.meta_path)), None)


def add_once(known: dict[str, Path], name: str, path: Path) -> None:
    if not known.setdefault(name, path).samefile(path):
        raise LonghaulError(
            f"{known[name]} and {path} would both be {name} in one job. Rename one of them."
        )


class _Search:
    def __init__(self, project: Location) -> None:
        self.files: dict[str, Path] = {}
        self.modules: dict[str, Path] = {}
        self.variables: set[str] = set()
        self._project, self._roots = project, [project]
        # Folders whose files are not named by their path in the project.
        self._moved: list[Location] = []
        self._tops: dict[str, Module | None] = {}
        self._unparsed: list[Location] = []

    def add_entry_file(self, file: str) -> Location:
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
            root = Location(above)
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

    def add_entry_module(self, dotted: str) -> Location | None:
        """Adds a module, and returns its file.

        Returns None if it is installed, or is not found here: the job's environment may have it.
        """
        words = dotted.split(".")
        chain = self._import(words)
        if chain and len(chain) < len(words) and chain[0].file:
            raise LonghaulError(
                f"{'.'.join(words[: len(chain)])} has no module {words[len(chain)]}. Correct the "
                "name."
            )
        return chain[-1].file if len(chain) == len(words) else None

    def locate(self, path: Path, default_name: str) -> Location:
        for folder in self._moved:
            in_project = path.is_relative_to(self._project.path) and not folder.name.parts
            if path.is_relative_to(folder.path) and not in_project:
                return folder / path.relative_to(folder.path).as_posix()
        return Location(path, PurePosixPath(default_name))

    def add(self, file: Location) -> None:
        if str(file.name) not in self.files and file.path.suffix == ".py":
            self._unparsed.append(file)
        add_once(self.files, str(file.name), file.path)

    def follow_imports(self) -> None:
        """Uses a worklist, since a chain of imports can exceed Python's recursion limit."""
        while self._unparsed:
            file = self._unparsed.pop()
            tree = syntax.parsed(file.path, str(file.name))
            self.variables |= syntax.variables(tree)
            for dots, dotted in syntax.imports(tree):
                if dots > len(file.name.parts) - 1:
                    continue  # This import fails at run time, and the code may expect that.
                folder = file
                for _ in range(dots):
                    folder = folder.parent
                self._import(dotted.split("."), Module(None, [folder]) if dots else None)

    def _import(self, words: list[str], package: Module | None = None) -> list[Module]:
        """Adds the files that importing a dotted name would run, and returns the local modules."""
        chain: list[Module] = []
        for word in takewhile(MODULE_NAME.fullmatch, words):
            if word == "*" and package:
                inits = [f / INIT for f in package.folders if (f / INIT).path.is_file()]
                for init in inits:
                    for name in syntax.exported(syntax.parsed(init.path, str(init.name))):
                        self._import([name], package)
            package = _find_in(package.folders, word) if package else self._resolve_top_level(word)
            if package is None:
                break
            if package.file:
                self.add(package.file)
            chain.append(package)
        return chain

    def _resolve_top_level(self, name: str) -> Module | None:
        if name in sys.stdlib_module_names or name == "longhaul":
            return None
        if name not in self._tops:
            local = _find_in(self._roots, name)
            self._tops[name] = module = (
                local if local and local.file else self._find_elsewhere(name, local)
            )
            if module and module.file:
                self.modules[name] = module.file.path
        return self._tops[name]

    def _find_elsewhere(self, name: str, local: Module | None) -> Module | None:
        """Resolves a name as Python does: a module anywhere beats a local namespace package."""
        spec = find_spec(name)
        if spec is None:
            return local
        paths = [Path(os.path.abspath(each)) for each in spec.submodule_search_locations or ()]
        folders = [Location(p, PurePosixPath(name)) for p in paths if not is_installed(p, name)]
        self._moved += folders
        if not (spec.has_location and spec.origin):
            return Module(None, [*(local.folders if local else ()), *folders])
        path = Path(os.path.abspath(spec.origin))
        if is_installed(path, name) or not path.is_file():
            return None
        return Module(Location(path, PurePosixPath(name if paths else "", path.name)), folders)


def import_folder(file: PurePosixPath, root: Path) -> PurePosixPath:
    """Returns an entry file's import root: its folder, or the parent of its top-level package."""
    return next((up for up in file.parents if not (root / up / INIT).is_file()), PurePosixPath())


def _find_in(folders: Sequence[Location], word: str) -> Module | None:
    portions = []
    # Unlike Path's methods, os.path does not raise for a name that is too long.
    for folder in folders:
        if os.path.isfile((folder / word / INIT).path):
            return Module(folder / word / INIT, [folder / word])
        for suffix in MODULE_SUFFIXES:
            if os.path.isfile((folder / f"{word}{suffix}").path):
                return Module(folder / f"{word}{suffix}")
        if os.path.isdir((folder / word).path):
            portions.append(folder / word)
    return Module(None, portions) if portions else None
