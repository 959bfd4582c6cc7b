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
from longhaul.store.faults import writing_in
from longhaul.store.folders import KEY_CHARACTERS, LOCKS, NAMES
from longhaul.store.versions import stamp, unstamp

VERSION = 1
CODE, FILES, INDEX = "code", "files", "code.json"
# Every copy may be run and none may be written to, so a file's own mode need not be in the key.
MODE = 0o555
# What running or editing code leaves beside it.
LITTER = ("__pycache__", ".pyc", "~", ".egg-info")
# What a folder holds that is nobody's code: a store, results, a report, or a Python environment.
# Were ours in a key, each run would change it.
NO_CODE = (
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
                f"{label}: {error.filename} cannot be read ({error.strerror}). Put that right."
            ) from None

    @cached_property
    def digest(self) -> str:
        """Of names and contents alone, so a project can be moved."""
        return checksum(dict(self.sha256s))

    def freeze(self, store: Path) -> Path:
        """Make the copy, or mend a purged one. Projects may do so side by side."""
        folder = copy_folder(store, self.digest)
        with writing_in(folder):
            ownership.mark(folder)
            (folder / FILES).mkdir(parents=True, exist_ok=True)
            for name, sha256 in self.sha256s.items():
                if not _holds(folder / FILES / name, sha256):
                    self._copy(name, folder / FILES / name)
            # Always, so that its time says when a job was last planned with it.
            index = stamp("code", VERSION) | {"files": dict(self.sha256s)}
            durable.write_json(folder / INDEX, index)
        return folder / FILES

    def _copy(self, name: str, target: Path) -> None:
        with durable.replacing(target) as aside:
            with suppress(FileNotFoundError):
                shutil.copyfile(self.paths[name], aside)
            if not _holds(aside, self.sha256s[name]):
                raise LonghaulError(
                    f"{self.paths[name]} has changed or gone while this command was planning. "
                    "Run it again."
                )
            aside.chmod(MODE)


def copy_folder(store: Path, digest: str) -> Path:
    return store / CODE / digest[:KEY_CHARACTERS]


def frozen(store: Path, digest: str) -> Path:
    """The absolute folder that holds a copy's files, once they have been found whole."""
    folder = copy_folder(store, digest)
    files = frozen_files(store, digest)
    if checksum(files) != digest or not all(
        _holds(folder / FILES / name, sha256) for name, sha256 in files.items()
    ):
        raise LonghaulError(
            f"{folder}, the copy of your code, has been purged or changed since this job was "
            "planned. Run the same command again, to have it made anew."
        )
    return (folder / FILES).absolute()


def frozen_files(store: Path, digest: str) -> dict[str, str]:
    """Each file's sha256, by its name in the copy."""
    index = copy_folder(store, digest) / INDEX
    record = durable.read_json(index)
    return dict(unstamp(record, "code", VERSION, index)["files"]) if record else {}


def named_files(label: str, patterns: Iterable[str], root: Path = Path()) -> dict[str, Path]:
    """The files that users name as files, folders or globs, by their names in a copy.

    What lies in `root` keeps its path from there. Anything else goes by its own last name.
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
    """Less what is hidden, litter and NO_CODE. Links are followed, but not in circles."""

    def walk(place: Path, above: frozenset[Path]) -> Iterator[Path]:
        if place.is_file():
            yield place
        elif place.is_dir() and (real := place.resolve()) not in above:
            for entry in sorted(place.iterdir()):
                if not entry.name.startswith(".") and not _is_no_code(entry):
                    yield from walk(entry, above | {real})

    return walk(folder, frozenset())


def _matching(label: str, pattern: str, root: Path) -> list[tuple[str, Path]]:
    plain = os.path.expanduser(pattern)
    matches = (
        [plain] if (root / plain).exists() else glob.glob(plain, root_dir=root, recursive=True)
    )
    places = [Path(os.path.abspath(root / match)) for match in sorted(matches)]
    # What the pattern spells out is meant, whatever it is.
    spelled = Path(os.path.abspath(root.joinpath(*takewhile(_is_plain, Path(plain).parts))))
    is_no_code = cache(_is_no_code)
    files = [
        (file.relative_to(root if place.is_relative_to(root) else place.parent).as_posix(), file)
        for place in places
        if matches == [plain]
        or not any(is_no_code(up) for up in (place, *place.parents) if spelled in up.parents)
        for file in files_below(place)
    ]
    if not files:
        raise LonghaulError(
            f"{label}: {pattern} names no file. Correct the path; a relative one starts in {root}."
        )
    return files


def _is_plain(part: str) -> bool:
    return glob.escape(part) == part


def _is_no_code(path: Path) -> bool:
    if path.name.endswith(LITTER):
        return True
    return path.is_dir() and any(all(os.path.exists(path / n) for n in names) for names in NO_CODE)


def _holds(path: Path, sha256: str) -> bool:
    return path.is_file() and durable.file_digest(path) == sha256
