"""Finding the files that a local HDF5 file links to, whose digests belong in the key too."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.formats.links import candidates, may_link
from longhaul.formats.spans import Span
from longhaul.store.digests import cached_digest, last_digest, read_cache_entry, write_cache_entry

KIND, VERSION = "links", 1


@dataclass(frozen=True)
class Linked:
    files: dict[str, str]  # the sha256, by absolute path
    # (sha256 of the linking file, the link's target as written, sha256 of the linked file). It has
    # no absolute path, so the files can be moved together without changing the key.
    links: list[tuple[str, str, str]]


def linked_from(path: Path, sha256: str, cache_folder: Path) -> Linked:
    """Follow links recursively. A missing file keeps its last known digest, or else is skipped.

    A missing file is an error only for a job that reads it, since not every link is needed.
    """
    first = os.path.abspath(path)
    files, links, level = {first: sha256}, set(), {first: sha256}
    while level:
        named, level = _targets(level, cache_folder), {}
        for name, targets in named.items():
            for target in targets:
                if found := _find(candidates(name, target), files, cache_folder):
                    links.add((files[name], target, found[1]))
                    if found[0] not in files:
                        level[found[0]] = files[found[0]] = found[1]
    del files[first]
    return Linked(files, sorted(links))


def _find(paths: list[str], known: Mapping[str, str], cache_folder: Path) -> tuple[str, str] | None:
    for path in paths:
        if os.path.isfile(path) and may_link(Span(Path(path))):
            return path, known.get(path) or cached_digest(Path(path), cache_folder)
    for path in paths:
        if not os.path.exists(path) and (digest := last_digest(Path(path), cache_folder)):
            return path, digest
    return None


def _targets(files: Mapping[str, str], cache_folder: Path) -> dict[str, list[str]]:
    """The link targets in each file, cached by its sha256."""
    entries = {path: cache_folder / f"links-{sha256[:32]}.json" for path, sha256 in files.items()}
    found, unknown = {}, []
    for path, entry in entries.items():
        if known := read_cache_entry(entry, KIND, VERSION):
            found[path] = known["targets"]
        elif may_link(Span(Path(path))):
            unknown.append(path)
    for path, targets in zip(unknown, _read(unknown), strict=True):
        # The job says what is wrong with a file that cannot be read.
        if targets is not None:
            found[path] = targets
            write_cache_entry(entries[path], KIND, VERSION, {"targets": targets})
    return found


def _read(paths: list[str]) -> list[list[str] | None]:
    if not paths:
        return []
    # In a process of its own, since planning imports no h5py.
    command = [sys.executable, "-P", "-m", "longhaul.formats.hdf5_tree"]
    done = subprocess.run(command, input=json.dumps(paths), capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise LonghaulError(f"The links in {paths[0]} cannot be read ({cause}). Check the file.")
    return list(json.loads(done.stdout))
