"""Lists the files in a user's folder, with their digests cached as for single files."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store.digests import SETTLED_AFTER_S, read_cache_entry, signature, write_cache_entry

KIND, VERSION = "listing", 1
# Save the cache this often, so that an interrupted scan of a large folder can resume.
SAVE_EVERY_S = 30.0
# What file managers leave behind, besides hidden files.
JUNK_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def is_junk_file(name: str) -> bool:
    """Returns whether a path in a folder or archive is hidden, or a file manager's metadata."""
    parts = set(name.lower().split("/")) - {".", ".."}
    return any(part.startswith(".") or part in JUNK_NAMES for part in parts)


@dataclass(frozen=True)
class Listing:
    folder: Path
    # A relative path → its sha256, and its stat signature if that can be trusted.
    files: dict[str, tuple[str, list[int] | None]]

    @property
    def digests(self) -> dict[str, str]:
        return {name: sha256 for name, (sha256, _) in self.files.items()}

    @property
    def digest(self) -> str:
        return checksum(["folder", self.digests])

    def first_changed(self, only: Collection[Path] | None = None) -> Path | None:
        """Returns a listed file that has changed or been deleted. New files do not count."""
        within = (path for path in only or () if path.is_relative_to(self.folder))
        asked = (path.relative_to(self.folder).as_posix() for path in within)
        for name in self.files if only is None else filter(self.files.__contains__, asked):
            known = self.files[name]
            try:
                now = _entry(self.folder / name, known)
            except OSError:
                return self.folder / name
            if now[0] != known[0]:
                return self.folder / name
            self.files[name] = now
        return None


def list_folder(folder: Path, cache_dir: Path) -> Listing:
    """Lists a folder. Only files that are new, or whose size, times or inode changed, are read."""
    known, files = (last_listing(folder, cache_dir) or Listing(folder, {})).files, {}
    saved_s = time.monotonic()
    try:
        for name in names_in(folder):
            files[name] = _entry(folder / name, known.get(name))
            if time.monotonic() - saved_s > SAVE_EVERY_S:
                _save(Listing(folder, known | files), cache_dir)
                saved_s = time.monotonic()
    except OSError as error:
        raise LonghaulError(
            f"{error.filename} cannot be read ({error.strerror}). Fix it, or move it out of the "
            "folder."
        ) from None
    if files and files != known:
        _save(Listing(folder, files), cache_dir)
    return Listing(folder, files)


def last_listing(folder: Path, cache_dir: Path) -> Listing | None:
    """Returns the cached listing of a folder, if there is one."""
    cached = read_cache_entry(_cache_path(folder, cache_dir), KIND, VERSION)
    if cached is None:
        return None
    return Listing(folder, {name: (each[0], each[1]) for name, each in cached["files"].items()})


def names_in(folder: Path) -> list[str]:
    """Returns the sorted relative paths of a folder's files."""
    return sorted(_walk(folder, "", ()))


def _walk(folder: Path, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Follows symlinks, except those that would form a cycle."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not is_junk_file(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*above, real))
        # List a dangling symlink, so that it is later reported as a missing file.
        elif entry.is_file() or not os.path.exists(entry.path):
            yield prefix + entry.name


def _entry(path: Path, known: tuple[str, list[int] | None] | None) -> tuple[str, list[int] | None]:
    before = signature(path)
    if known and known[1] == before:
        return known
    settled = time.time() - path.stat().st_ctime > SETTLED_AFTER_S
    digest = durable.file_digest(path)
    return digest, before if settled and signature(path) == before else None


def _save(listing: Listing, cache_dir: Path) -> None:
    write_cache_entry(
        _cache_path(listing.folder, cache_dir), KIND, VERSION, {"files": listing.files}
    )


def _cache_path(folder: Path, cache_dir: Path) -> Path:
    return cache_dir / f"{checksum([str(folder), 'folder'])[:32]}.json"
