"""Frames in an HDF5 file that is written in SWMR mode, or in the data files of a master file."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, listing
from longhaul.formats.hdf5 import array_at, numbered_stacks
from longhaul.formats.hdf5_tree import Node, links_in, local_datasets, opened, source_file
from longhaul.formats.scans import Scan
from longhaul.formats.signatures import format_of
from longhaul.formats.spans import Span
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.stacks import Stack, scan_in
from longhaul.store.digests import signature
from longhaul.watch.files import NotWrittenError, ScanChanged, ScanFiles, is_closed
from longhaul.watch.frames import OVERTAKEN_S, GrowingFrames, frames_in
from longhaul.watch.written import appears_whole, begun, is_fill

# An Eiger's master file announces the product of these.
_EIGER_COUNTS = ("nimages", "ntrigger")


@dataclass(frozen=True)
class _DataFile:
    span: Span
    array: Array
    fill: Any
    written: int  # frames
    is_closed: bool
    is_full: bool  # whether it is written to a size that it cannot exceed


class Hdf5Frames(GrowingFrames):
    def __init__(self, field: ArrayField, files: ScanFiles) -> None:
        super().__init__()
        self._field, self._files = field, files
        self._member, self._where = files.find(field), files.describe(field)
        self._path = ""
        self._scan: Scan | None = None
        # The sources of a virtual dataset: file, path and number of frames.
        self._sources: list[tuple[str, str, int]] = []
        self._data: list[_DataFile] = []
        self._open_at_s = math.inf  # when a poll last saw the writer
        self._listed_ahead = 0  # the number of links, when several last led to no file yet
        # The time and count of each recent poll. Frames before the oldest are not waited for.
        self._counts: deque[tuple[float, float]] = deque()
        self.newest = self._member.path

    def poll(self, *, is_last: bool = False) -> None:
        span, now_s = self._member.span(self._where), time.monotonic()
        if not self._data:
            self._locate(span)
        elif is_last:
            self._read_metadata_again(span)
        try:
            with opened(span, self._where) as root:
                self._poll(root)
        finally:
            self._counts.append((now_s, self.count))
            while len(self._counts) > 1 and self._counts[1][0] <= now_s - OVERTAKEN_S:
                self._counts.popleft()
            if is_last:
                self._counts = deque([(-math.inf, math.inf)])
        if is_last and self._data and not self._data[-1].is_closed:
            raise NotWrittenError(f"The writer has not closed {self._data[-1].span.path}.")

    def identity(self) -> list[Any]:
        return [signature(each) for each in (self._member.path, *(d.span.path for d in self._data))]

    def _locate(self, span: Span) -> None:
        """Finds the frames as a dataset's field would, but needs none of them to exist."""
        if (kind := format_of(span)) != "HDF5":
            raise LonghaulError(
                f"{self._where} is not HDF5 but {kind}. Name an HDF5 file, or a folder of frames."
            )
        name = self._field.array
        scan = scan_in(self._member, name, self._where, self._files)
        if scan and scan.frames and "/" not in (name or "").strip("/"):
            name = scan.frames
        with opened(span, self._where) as root:
            self._path = f"/{(name or _only_stack(root)).strip('/')}"
            node = _get(root, self._path)
            self._scan = scan if scan and scan.frames == self._path else None
            if node.is_array and node.item.is_virtual:
                self._sources = _consecutive_sources(node)
                self.announced = sum(count for *_, count in self._sources)
            elif numbered_stacks(node):
                self.announced = _announced_by_eiger(root)

    def _read_metadata_again(self, span: Span) -> None:
        """A writer may add the mask or the geometry as it closes the file."""
        path = self._path
        self._locate(span)
        if self._path != path:
            raise ScanChanged
        self.first = self.first and replace(self.first, scan=self._scan)

    def _poll(self, root: Node) -> None:
        node = _get(root, self._path)
        openers: list[Callable[[Node], Node]] = [lambda node: node]
        if self._sources:
            openers = [partial(_source, *each[:2]) for each in self._sources]
        elif names := numbered_stacks(node):
            # A link is missing, too, if a later one was added first.
            first = int(names[0][-6:])
            numbers = range(min(first, 1), int(names[-1][-6:]) + 1)
            openers = [partial(_get, path=f"data_{number:06}") for number in numbers]
        elif not node.is_array:
            raise NotWrittenError(f"{self._where}: {self._path} holds no frames.")
        for number in range(max(len(self._data) - 1, 0), len(openers)):
            try:
                with node.scoped() as here:
                    self._look_at(number, openers[number](here))
            except NotWrittenError as error:
                self._listed_ahead = (
                    len(openers) if number + 1 < len(openers) else self._listed_ahead
                )
                # The link's file may be there, and growing.
                self.newest = error.path or self.newest
                raise
            if not self._data[-1].is_closed:
                self._open_at_s = time.monotonic()
                return
        last = self._data[-1]
        if self._sources or not node.is_array:
            # Links that were made ahead of their files are the whole scan.
            self.has_ended = self._listed_ahead == len(openers) and not self.unwritten
        else:
            self.has_ended = last.is_full or time.monotonic() - self._open_at_s > OVERTAKEN_S

    def _look_at(self, number: int, node: Node) -> None:
        """Counts the frames of a data file. The file before it is then taken to be complete."""
        was_closed, dataset = is_closed(node.span), node.item
        if not node.is_array or dataset.is_virtual:
            raise LonghaulError(
                f"{node.file}: {node.path} is not a plain array. Name one with `array`."
            )
        if not dataset.id.get_storage_size() if was_closed else not dataset.size:
            raise NotWrittenError(f"{node.span.path} holds no frame.", node.span.path)
        array, is_new = array_at(node), number == len(self._data)
        stored, known = frames_in(array), 0 if is_new else self._data[number].written
        if stored < known:
            raise ScanChanged
        written = begun(dataset, dataset.ndim - 2, known)
        if written > known and not (was_closed or appears_whole(dataset)):
            written -= 1
        if self._sources:
            limit = self._sources[number][2]
            stored, written = min(stored, limit), min(written, limit)
        is_full = written == stored and dataset.shape == dataset.maxshape
        found = _DataFile(node.span, array, dataset.fillvalue, written, was_closed, is_full)
        if is_new:
            if self._sources and number and self.count + self.unwritten != self._start_of(number):
                raise NotWrittenError(f"{self._data[-1].span.path} holds too few frames.")
            self._starts[-1] += self.unwritten
            self._starts.append(0)
        self._data[number:] = [found]
        self._starts[-1] = self._starts[-2] + written
        self.unwritten, self.newest = (stored - written) * was_closed, node.span.path
        if not number:
            self.first = Stack(array, None, self._scan, self._member)

    def _start_of(self, number: int) -> int:
        return sum(count for *_, count in self._sources[:number])

    def _read(self, number: int, start: int, stop: int) -> NDArray[Any]:
        data = self._data[number]
        frames = self._frames_of(data.array, start, stop)
        is_empty, first = is_fill(frames, data.fill), self._starts[number] + start
        # Such a frame is blank or lost, unless a writer with several threads is about to add it.
        at_s, overtaken = self._counts[0]
        overtaken *= time.monotonic() - at_s >= OVERTAKEN_S
        awaited = np.flatnonzero(is_empty & (first + np.arange(len(frames)) >= overtaken))
        if len(awaited) and not awaited[0]:
            raise NotWrittenError(f"Frame {first:,} is empty.")
        frames[is_empty] = 0
        return frames[: awaited[0]] if len(awaited) else frames


def _get(node: Node, path: str) -> Node:
    if (found := node.get(path)) is None:
        raise LonghaulError(f"{node.file} has no {path}. See `longhaul inspect`.")
    return found


def _source(file: str, path: str, node: Node) -> Node:
    return node.in_file(source_file(file), source_file(path))


def _only_stack(root: Node) -> str:
    links = links_in(root)
    stacks = [p for p, item in local_datasets(root, links) if item.is_virtual or item.ndim > 2]
    external = [path for path, link in links.items() if hasattr(link, "filename")]
    groups = {path.rpartition("/")[0] or "/" for path in external}
    stacks = stacks or [path for path in groups if numbered_stacks(_get(root, path))] or external
    if not stacks:
        raise NotWrittenError(f"{root.file} holds no stack of frames.")
    if len(stacks) > 1:
        raise LonghaulError(f"{root.file} holds {listing(stacks)}. Say which, with `array`.")
    return stacks[0]


def _announced_by_eiger(root: Node) -> int | None:
    nodes = [root.get(f"entry/instrument/detector/detectorSpecific/{n}") for n in _EIGER_COUNTS]
    counts = [int(array_at(node).read_all().sum()) for node in nodes if node]
    return math.prod(counts) if len(counts) == len(nodes) and min(counts) > 0 else None


def _consecutive_sources(node: Node) -> list[tuple[str, str, int]]:
    """Returns the sources of a virtual dataset that joins whole stacks, one after another."""
    found, start = [], 0
    mappings = sorted(node.item.virtual_sources(), key=lambda m: m.vspace.get_select_bounds())
    for space, file, path, source in mappings:
        (first, *_), (last, *_) = space.get_select_bounds()
        count, size = last + 1 - first, space.get_select_npoints()
        is_whole = len(space.shape) == 3 and size == count * math.prod(space.shape[1:])
        if source.get_select_type() == h5s.SEL_HYPERSLABS:
            low, high = source.get_select_bounds()
            is_whole &= not any(low) and size == math.prod(n + 1 for n in high)
        if first != start or not is_whole:
            raise LonghaulError(
                f"{node.file}: {node.path} interleaves or tiles its sources, so it can be read "
                "only once it is complete. Then use `snakemake infer_…`."
            )
        found.append((file, path, count))
        start += count
    return found
