"""The files that a local HDF5 file links to. They decide a result as much as it does."""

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
from longhaul.store.digests import last_digest, read_note, remembered_digest, write_note

KIND, VERSION = "links", 1


@dataclass(frozen=True)
class Linked:
    files: dict[str, str]  # the sha256, by absolute path
    # The sha256 of a file, a name in it, and the sha256 of the file that this stands for. No path
    # of this machine is in it, so the files can move together and keep their key.
    links: list[tuple[str, str, str]]


def linked_from(path: Path, sha256: str, memory: Path) -> Linked:
    """A file that has been archived counts as it was last seen. One never seen is left out.

    Either is an error only to a job that reads it: a file may link to more than is needed.
    """
    first = os.path.abspath(path)
    files, links, level = {first: sha256}, set(), {first: sha256}
    while level:
        named, level = _targets(level, memory), {}
        for name, targets in named.items():
            for target in targets:
                if found := _find(candidates(name, target), files, memory):
                    links.add((files[name], target, found[1]))
                    if found[0] not in files:
                        level[found[0]] = files[found[0]] = found[1]
    del files[first]
    return Linked(files, sorted(links))


def _find(paths: list[str], known: Mapping[str, str], memory: Path) -> tuple[str, str] | None:
    for path in paths:
        if os.path.isfile(path) and may_link(Span(Path(path))):
            return path, known.get(path) or remembered_digest(Path(path), memory)
    for path in paths:
        if not os.path.exists(path) and (digest := last_digest(Path(path), memory)):
            return path, digest
    return None


def _targets(files: Mapping[str, str], memory: Path) -> dict[str, list[str]]:
    """The names in each file. They are remembered by its sha256."""
    notes = {path: memory / f"links-{sha256[:32]}.json" for path, sha256 in files.items()}
    found, unknown = {}, []
    for path, note in notes.items():
        if known := read_note(note, KIND, VERSION):
            found[path] = known["targets"]
        elif may_link(Span(Path(path))):
            unknown.append(path)
    for path, targets in zip(unknown, _read(unknown), strict=True):
        # The job says what is wrong with a file that cannot be read.
        if targets is not None:
            found[path] = targets
            write_note(notes[path], KIND, VERSION, {"targets": targets})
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
