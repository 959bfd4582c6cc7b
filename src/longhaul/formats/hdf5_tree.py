"""Walking through HDF5 files. Links are followed here, and never by the library.

The library would open any file that a link names, and fill in for one that it cannot find.
Run as a program, this prints the files that others link to, for a planner that imports no h5py.
"""

import itertools
import json
import math
import os
import posixpath
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.limits import MOST_DEPTH, out_of_memory
from longhaul.formats.spans import Span

# In all, on the way to one array. The library allows 16.
MOST_LINKS = 32
# What is larger is no name, unit or direction.
LARGEST_NOTE_BYTES = 2**16
# In a virtual dataset, this file's name for itself.
SAME_FILE = "."


@dataclass(frozen=True)
class Node:
    """A group or an array, while its file is open."""

    item: Any
    span: Span  # of the file that holds it
    path: str  # as it was reached from the first file
    file: str  # names the file that holds it, in an error
    _opened: ExitStack

    @property
    def is_array(self) -> bool:
        return isinstance(self.item, h5py.Dataset)

    @property
    def names(self) -> list[str]:
        is_group = isinstance(self.item, h5py.Group)
        return [name for name in self.item if isinstance(name, str)] if is_group else []

    def text(self, attribute: str) -> str:
        return as_text(self._attribute(attribute, _is_string))

    def numbers(self, attribute: str) -> NDArray[Any]:
        """Flat, and empty if the attribute holds anything else."""
        found = self._attribute(attribute, lambda dtype: dtype.kind in "biuf")
        return np.ravel(() if found is None else found)

    @property
    def unit(self) -> str:
        return self.text("units") or self.text("unit") or self.text("Units")

    @property
    def own_text(self) -> str:
        """If it is a single string, which lies in this file."""
        item = self.item
        is_here = self.is_array and not (item.is_virtual or item.external)
        is_text = is_here and _is_string(item.dtype) and _is_note(item) and item.size == 1
        return as_text(item[()]) if is_text else ""

    def link(self, name: str) -> Any:
        return self.item.get(name, getlink=True) if isinstance(self.item, h5py.Group) else None

    def get(self, path: str, hops: Iterator[int] | None = None) -> "Node | None":
        """None if there is no such thing. A link that leads nowhere is an error."""
        hops = hops or itertools.count()
        node: Node | None = self._to(self.item.file, "/") if path.startswith("/") else self
        for name in path.split("/"):
            if node and name not in ("", "."):
                node = node._child(name, hops)
        return node

    def children(self, skip: Container[str] = ()) -> Iterator["Node"]:
        """Those that can be reached."""
        for name in self.names:
            try:
                child = None if name in skip else self._child(name, itertools.count())
            except LonghaulError:
                continue
            if child:
                yield child

    def own_children(self) -> Iterator["Node"]:
        """Without the soft and external links."""
        return self.children({n for n in self.names if not isinstance(self.link(n), h5py.HardLink)})

    def in_file(self, target: str, path: str, hops: Iterator[int] | None = None) -> "Node":
        """What a link from here to `path` in the file `target` leads to."""
        root, at = self._to(self.item.file, "/"), f"{self.file}: {self.path}"
        hops = hops or itertools.count()
        if next(hops) >= MOST_LINKS:
            raise LonghaulError(
                f"{at} is a link that leads round in a circle, or through over {MOST_LINKS} "
                "others. Mend it."
            )
        if target != SAME_FILE:
            if self.span.links is None:
                raise LonghaulError(f"{at} lies in {target}. Name that file.")
            span = self.span.links.linked(target, at)
            root = self._opened.enter_context(opened(span, f"{self.file} → {target}"))
        if (found := root.get(path, hops)) is None:
            raise LonghaulError(f"{at} leads to {path}, which {root.file} lacks. Get a whole copy.")
        return found

    @contextmanager
    def briefly(self) -> Iterator["Node"]:
        """Files that are reached from this are closed at its end: there may be thousands."""
        with ExitStack() as others:
            yield replace(self, _opened=others)

    def _attribute(self, name: str, fits: Callable[[np.dtype[Any]], bool]) -> Any:
        """Reading one of some other type can crash the library, if the file is damaged."""
        if name not in self.item.attrs:
            return None
        stored = self.item.attrs.get_id(name)
        return self.item.attrs[name] if fits(stored.dtype) and _is_note(stored) else None

    def _child(self, name: str, hops: Iterator[int]) -> "Node | None":
        link, path = self.link(name), posixpath.join(self.path, name)
        if link is None or isinstance(link, h5py.HardLink):
            return link and self._to(self.item[name], path)
        here = self._to(self.item, path)
        if isinstance(link, h5py.SoftLink):
            found = here.in_file(SAME_FILE, posixpath.join(self.item.name, link.path), hops)
        else:
            found = here.in_file(link.filename, link.path, hops)
        return found._to(found.item, path)

    def _to(self, item: Any, path: str) -> "Node":
        return Node(item, self.span, path, self.file, self._opened)


def _is_string(dtype: np.dtype[Any]) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def _is_note(stored: Any) -> bool:
    shape = stored.shape
    return shape is not None and math.prod(shape) * stored.dtype.itemsize <= LARGEST_NOTE_BYTES


def as_text(value: Any) -> str:
    """A name or a unit, in any of the ways that HDF5 can hold one."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if not isinstance(value, bytes):
        return ""
    try:
        return value.decode().strip("\0 ")
    except UnicodeDecodeError:
        return value.decode("latin-1").strip("\0 ")


@contextmanager
def opened(span: Span, where: str) -> Iterator[Node]:
    """The root group."""
    # Through a stream, which takes no file lock and opens no other file.
    with span.open() as stream:
        try:
            with h5py.File(stream, "r") as file, ExitStack() as others:
                yield Node(file, span, "/", where, others)
        except MemoryError:
            raise out_of_memory(where) from None
        # The library reports damage as any of these, by where it meets it.
        except (
            OSError,
            ArithmeticError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise LonghaulError(
                f"{where} is a damaged or cut-off HDF5 file ({error}). Get a whole copy."
            ) from None


def links_in(root: Node) -> dict[str, Any]:
    """Every path in this one file, with its link. Names that are not UTF-8 are left out."""
    names: list[str | bytes] = []

    # True ends the walk, which would otherwise overrun the library's stack.
    def note(name: str | bytes) -> bool | None:
        names.append(name)
        return os.fsencode(name).count(b"/") > MOST_DEPTH or None

    if root.item.visit_links(note):
        raise LonghaulError(f"{root.file} nests over {MOST_DEPTH} groups. Save it with fewer.")
    return {f"/{name}": root.link(name) for name in names if isinstance(name, str)}


def own_arrays(root: Node, links: dict[str, Any]) -> Iterator[tuple[str, h5py.Dataset]]:
    items = ((p, root.item[p]) for p, link in links.items() if isinstance(link, h5py.HardLink))
    return ((path, item) for path, item in items if isinstance(item, h5py.Dataset))


def source_file(name: str) -> str:
    """As a virtual dataset spells it."""
    return name.replace("%%", "%")


def targets(span: Span) -> list[str] | None:
    """The other files that this one names. None if it cannot be read."""
    try:
        with opened(span, "") as root:
            links = links_in(root)
            found = {each.filename for each in links.values() if hasattr(each, "filename")}
            for _, item in own_arrays(root, links):
                sources = item.virtual_sources() if item.is_virtual else ()
                found |= {source_file(each.file_name) for each in sources}
    except (LonghaulError, OSError):
        return None
    return sorted(found - {SAME_FILE})


if __name__ == "__main__":
    json.dump([targets(Span(Path(path))) for path in json.load(sys.stdin)], sys.stdout)
