"""Traverses HDF5 files, resolving links here instead of leaving them to the HDF5 library.

The library would open any file that a link names, and return fill values for a missing one. Run as
a program, this module prints the files that each given file links to, so that planning need not
import h5py.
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
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.limits import MAX_DEPTH, out_of_memory
from longhaul.formats.signatures import hdf5_writer
from longhaul.formats.spans import Span

# The total on the path to one array. The HDF5 library allows 16.
MAX_LINKS = 32
# Anything larger cannot be a name, a unit or a direction.
MAX_METADATA_BYTES = 2**16
# How a virtual dataset refers to its own file.
SAME_FILE = "."


@dataclass(frozen=True)
class Node:
    """A group or a dataset. It is only valid while its file is open."""

    item: Any
    span: Span  # the file that holds it
    path: str  # the path by which it was reached from the first file
    file: str  # the name of the file that holds it, for error messages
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
        """Return a numeric attribute as a flat array, which is empty if it is not numeric."""
        found = self._attribute(attribute, lambda dtype: dtype.kind in "biuf")
        return np.ravel(() if found is None else found)

    @property
    def unit(self) -> str:
        return self.text("units") or self.text("unit") or self.text("Units")

    @property
    def scalar_text(self) -> str:
        """The dataset's value if it is a single string stored in this file, or else ""."""
        item = self.item
        is_here = self.is_array and not (item.is_virtual or item.external)
        is_text = is_here and _is_string(item.dtype) and _is_small(item) and item.size == 1
        return as_text(item[()]) if is_text else ""

    def link(self, name: str) -> Any:
        return self.item.get(name, getlink=True) if isinstance(self.item, h5py.Group) else None

    def get(self, path: str, hops: Iterator[int] | None = None) -> "Node | None":
        """Return the node at `path`, or None if there is none. A dangling link raises."""
        hops = hops or itertools.count()
        node: Node | None = self._to(self.item.file, "/") if path.startswith("/") else self
        for name in path.split("/"):
            if node and name not in ("", "."):
                node = node._child(name, hops)
        return node

    def children(self, skip: Container[str] = ()) -> Iterator["Node"]:
        """Yield the children, skipping dangling links."""
        for name in self.names:
            try:
                child = None if name in skip else self._child(name, itertools.count())
            except LonghaulError:
                continue
            if child:
                yield child

    def hard_children(self) -> Iterator["Node"]:
        """Yield the children that are hard links, skipping soft and external links."""
        return self.children({n for n in self.names if not isinstance(self.link(n), h5py.HardLink)})

    def in_file(self, target: str, path: str, hops: Iterator[int] | None = None) -> "Node":
        """Resolve a link from this node to `path` in the file `target`."""
        root, at = self._to(self.item.file, "/"), f"{self.file}: {self.path}"
        hops = hops or itertools.count()
        if next(hops) >= MAX_LINKS:
            raise LonghaulError(
                f"{at} is a link that leads round in a circle, or through over {MAX_LINKS} "
                "others. Correct it."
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
    def scoped(self) -> Iterator["Node"]:
        """Yield a copy whose linked files are closed on exit. There may be thousands of them."""
        with ExitStack() as others:
            yield replace(self, _opened=others)

    def _attribute(self, name: str, accepts: Callable[[np.dtype[Any]], bool]) -> Any:
        """Read an attribute only if its dtype fits: in a corrupt file, others can crash HDF5."""
        if name not in self.item.attrs:
            return None
        stored = self.item.attrs.get_id(name)
        return self.item.attrs[name] if accepts(stored.dtype) and _is_small(stored) else None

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


def _is_small(stored: Any) -> bool:
    shape = stored.shape
    return shape is not None and math.prod(shape) * stored.dtype.itemsize <= MAX_METADATA_BYTES


def as_text(value: Any) -> str:
    """Convert any of HDF5's string representations to str. Return "" for anything else."""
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
    """Open an HDF5 file, and yield its root group."""
    # Opening a file object takes no file lock, and stops HDF5 from opening other files.
    with span.open() as stream:
        try:
            with _file(span, stream) as file, ExitStack() as others:
                yield Node(file, span, "/", where, others)
        except MemoryError:
            raise out_of_memory(where) from None
        # HDF5 reports corruption as any of these, depending on where it finds it.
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


def _file(span: Span, stream: BinaryIO) -> h5py.File:
    if span.may_grow and hdf5_writer(span) == "swmr":
        # SWMR needs a path. A lock could make the writer fail when it next opens the file.
        return h5py.File(span.path, "r", swmr=True, locking=False)
    return h5py.File(stream, "r")


def links_in(root: Node) -> dict[str, Any]:
    """Return every path in this file, with its link. Names that are not UTF-8 are skipped."""
    names: list[str | bytes] = []

    # Returning True stops the traversal, before deep nesting overflows HDF5's stack.
    def visit(name: str | bytes) -> bool | None:
        names.append(name)
        return os.fsencode(name).count(b"/") > MAX_DEPTH or None

    if root.item.visit_links(visit):
        raise LonghaulError(f"{root.file} nests over {MAX_DEPTH} groups. Save it with fewer.")
    return {f"/{name}": root.link(name) for name in names if isinstance(name, str)}


def local_datasets(root: Node, links: dict[str, Any]) -> Iterator[tuple[str, h5py.Dataset]]:
    items = ((p, root.item[p]) for p, link in links.items() if isinstance(link, h5py.HardLink))
    return ((path, item) for path, item in items if isinstance(item, h5py.Dataset))


def source_file(name: str) -> str:
    """Unescape a source name of a virtual dataset, in which %% means %."""
    return name.replace("%%", "%")


def targets(span: Span) -> list[str] | None:
    """Return the other files that this one links to, or None if it cannot be read."""
    try:
        with opened(span, "") as root:
            links = links_in(root)
            found = {each.filename for each in links.values() if hasattr(each, "filename")}
            for _, item in local_datasets(root, links):
                sources = item.virtual_sources() if item.is_virtual else ()
                found |= {source_file(each.file_name) for each in sources}
    except (LonghaulError, OSError):
        return None
    return sorted(found - {SAME_FILE})


if __name__ == "__main__":
    json.dump([targets(Span(Path(path))) for path in json.load(sys.stdin)], sys.stdout)
