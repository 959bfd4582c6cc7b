"""Users' code: keyed by its content, and frozen in the store for jobs to run from.

    store/code/<digest>/files/      the copy
    store/code/<digest>/code.json   each file's sha256; written last

Planning makes the copy before it submits a job, so that a later edit does not reach the job.
"""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store import ownership
from longhaul.store.folders import KEY_CHARACTERS, LOCKS, NAMES
from longhaul.store.os_errors import writing_in
from longhaul.store.versions import stamp, unstamp

VERSION = 1
CODE, FILES, INDEX = "code", "files", "code.json"
# Copies are always executable and read-only, so a file's mode need not be in the key.
MODE = 0o555
# Files that running or editing code leaves behind.
IGNORED_SUFFIXES = ("__pycache__", ".pyc", "~", ".egg-info")
# Markers of folders that are not code: a store, results, a report, or a Python environment. If
# longhaul's own output were in a key, every run would change that key.
IGNORED_FOLDER_MARKERS = (
    (LOCKS, NAMES),
    (LOCKS, CODE),
    (".longhaul.json",),
    (".report.json",),
    ("pyvenv.cfg",),
    ("conda-meta",),
)


@dataclass(frozen=True)
class Code:
    """A set of files, each under the relative name that it has in the copy."""

    paths: Mapping[str, Path]
    sha256s: Mapping[str, str]

    @classmethod
    def of(cls, label: str, paths: Mapping[str, Path]) -> "Code":
        """`label` is the setting that names the files, for errors."""
        try:
            return cls(paths, {name: durable.file_digest(paths[name]) for name in sorted(paths)})
        except OSError as error:
            raise LonghaulError(
                f"{label}: {error.filename} cannot be read ({error.strerror}). Fix that file."
            ) from None

    @cached_property
    def digest(self) -> str:
        """A checksum of names and contents only, so that a project can be moved."""
        return checksum(dict(self.sha256s))

    def freeze(self, store: Path) -> Path:
        """Creates the frozen copy, or repairs a purged one. Safe to run concurrently."""
        folder = copy_folder(store, self.digest)
        with writing_in(folder):
            ownership.mark(folder)
            (folder / FILES).mkdir(parents=True, exist_ok=True)
            for name, sha256 in self.sha256s.items():
                if not _has_digest(folder / FILES / name, sha256):
                    self._copy(name, folder / FILES / name)
            # Always rewritten, so that its mtime says when a job was last planned with it.
            index = stamp("code", VERSION) | {"files": dict(self.sha256s)}
            durable.write_json(folder / INDEX, index)
        return folder / FILES

    def _copy(self, name: str, target: Path) -> None:
        with durable.replacing(target) as aside:
            with suppress(FileNotFoundError):
                shutil.copyfile(self.paths[name], aside)
            if not _has_digest(aside, self.sha256s[name]):
                raise LonghaulError(
                    f"{self.paths[name]} has changed or gone while this command was planning. "
                    "Run it again."
                )
            aside.chmod(MODE)


def copy_folder(store: Path, digest: str) -> Path:
    return store / CODE / digest[:KEY_CHARACTERS]


def frozen(store: Path, digest: str) -> Path:
    """Verifies a frozen copy, and returns the absolute path of its files."""
    return verified_copy(store, digest)[0]


def verified_copy(store: Path, digest: str) -> tuple[Path, dict[str, str]]:
    """Like `frozen`, but also returns each file's sha256 by name."""
    folder = copy_folder(store, digest)
    files = frozen_files(store, digest)
    if checksum(files) != digest or not all(
        _has_digest(folder / FILES / name, sha256) for name, sha256 in files.items()
    ):
        raise LonghaulError(
            f"{folder}, the copy of your code, has been purged or changed since this job was "
            "planned. Run the same command again, to recreate it."
        )
    return (folder / FILES).absolute(), files


def frozen_files(store: Path, digest: str) -> dict[str, str]:
    """Returns each file's sha256, by its name in the copy."""
    index = copy_folder(store, digest) / INDEX
    record = durable.read_json(index)
    return dict(unstamp(record, "code", VERSION, index)["files"]) if record else {}


def named_files(label: str, patterns: Iterable[str], root: Path = Path()) -> dict[str, Path]:
    """Expands files, folders and globs. Returns the files by their names in the frozen copy.

    A file under `root` keeps its relative path. Any other match is named by its base name.
    """
    found: dict[str, Path] = {}
    for pattern in patterns:
        for name, path in _matching(label, pattern, Path(os.path.abspath(root))):
            if found.setdefault(name, path) != path:
                raise LonghaulError(
                    f"{label}: {found[name]} and {path} would both be {name} in the copy that "
                    "jobs run from. Name a folder that holds one of them, or rename it."
                )
    return found


def files_below(folder: Path) -> Iterator[Path]:
    """Yields a folder's files, except hidden and ignored ones. Follows symlinks, but not cycles."""

    def walk(place: Path, above: frozenset[Path]) -> Iterator[Path]:
        if place.is_file():
            yield place
        elif place.is_dir() and (real := place.resolve()) not in above:
            for entry in sorted(place.iterdir()):
                if not entry.name.startswith(".") and not _is_ignored(entry):
                    yield from walk(entry, above | {real})

    return walk(folder, frozenset())


def _matching(label: str, pattern: str, root: Path) -> list[tuple[str, Path]]:
    plain = os.path.expanduser(pattern)
    matches = (
        [plain] if (root / plain).exists() else glob.glob(plain, root_dir=root, recursive=True)
    )
    places = [Path(os.path.abspath(root / match)) for match in sorted(matches)]
    # The literal prefix of the pattern is never ignored: the user asked for it.
    literal_prefix = Path(
        os.path.abspath(root.joinpath(*takewhile(_is_literal, Path(plain).parts)))
    )
    is_ignored = cache(_is_ignored)
    files = [
        (file.relative_to(root if place.is_relative_to(root) else place.parent).as_posix(), file)
        for place in places
        if matches == [plain]
        or not any(is_ignored(up) for up in (place, *place.parents) if literal_prefix in up.parents)
        for file in files_below(place)
    ]
    if not files:
        raise LonghaulError(
            f"{label}: {pattern} names no file. Correct the path; a relative one starts in {root}."
        )
    return files


def _is_literal(part: str) -> bool:
    return glob.escape(part) == part


def _is_ignored(path: Path) -> bool:
    if path.name.endswith(IGNORED_SUFFIXES):
        return True
    return path.is_dir() and any(
        all(os.path.exists(path / n) for n in names) for names in IGNORED_FOLDER_MARKERS
    )


def _has_digest(path: Path, sha256: str) -> bool:
    return path.is_file() and durable.file_digest(path) == sha256
