"""Recursively unpacks nested archives and compression layers into the output tree."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from longhaul.fetch.archives import Member, quoted, recognise, tar_members, zip_members
from longhaul.fetch.compression import DECODERS, Stream, UnpackError, decoded, discard, read_range
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.fetch.unpacking.budget import MAX_NESTING, Budget
from longhaul.fetch.unpacking.checkpoints import Checkpoints
from longhaul.fetch.unpacking.names import (
    SOURCE,
    bad_member_error,
    empty_archive_error,
    is_macos_metadata,
    link_target,
    name_clash_error,
    safe_parts,
    without_suffixes,
)
from longhaul.fetch.unpacking.tree import SPOOL
from longhaul.progress import Progress

_EMPTY_TAR = bytes(10240)
_MAX_LINK_HOPS = 40


class Unpacker:
    """Resumes the outermost archive or file at its checkpoint. Nested archives restart."""

    def __init__(
        self, source: BinaryIO, checkpoints: Checkpoints, budget: Budget, progress: Progress
    ) -> None:
        self._source, self._size = source, source.seek(0, os.SEEK_END)
        self._checkpoints, self._budget, self._progress = checkpoints, budget, progress
        self._tree, self._found = checkpoints.tree, checkpoints.tree.contents
        self._reported_bytes = 0

    def unpack_source(self) -> None:
        compressions, kind = self._detect_layers()
        if kind == "zip":
            self._add_outermost_zip(compressions)
        elif kind == "tar":
            stream = self._open_at_checkpoint(compressions)

            def after_member() -> None:
                self._checkpoints.reached(stream.position)
                self._checkpoints.finished_member()

            self._add_archive(tar_members(stream, after_member), SOURCE, "", len(compressions) + 1)
        else:
            stream = self._open_at_checkpoint(compressions)
            self._tree.add_file(SINGLE_MEMBER, self._with_checkpoints(stream), stream.position)
        self._checkpoints.finish(self._renames())

    def _detect_layers(self) -> tuple[list[str], str | None]:
        """Return the source's compressions, outermost first, and the archive type, if any."""
        stream, compressions = self._source_from(0), list[str]()
        while (kind := _detect_format(stream, len(compressions))) in DECODERS:
            compressions.append(kind)
            stream = self._metered(decoded(stream, kind), SOURCE)
        if not kind and not compressions:
            raise UnpackError(
                f"{SOURCE} is empty, cut off, or not a tar, zip, gz, bz2, xz or zst. "
                "Check that its source is the right file."
            )
        # Inside an archive these zeros may be data, but as a whole download they are an empty tar.
        if not kind and stream.peek(len(_EMPTY_TAR) + 1) == _EMPTY_TAR:
            raise empty_archive_error(SOURCE)
        return compressions, kind

    def _open_at_checkpoint(self, compressions: list[str]) -> Stream:
        """Return the decompressed source, from the checkpoint's position on."""
        place = self._checkpoints.place
        source_offset, offset = place.restart if compressions else (place.offset, place.offset)
        stream = source = self._source_from(source_offset)

        def on_stream_start(given: int) -> None:
            self._checkpoints.can_restart_at(source.position, offset + given)

        for compression in compressions:
            chunks = decoded(
                stream, compression, on_stream_start if len(compressions) == 1 else None
            )
            stream = self._metered(chunks, SOURCE, offset)
        discard(stream.take(place.offset - offset))
        return stream

    def _add_outermost_zip(self, compressions: list[str]) -> None:
        checkpoints = self._checkpoints

        def add(file: BinaryIO) -> None:
            skip, after_member = checkpoints.place.members, checkpoints.finished_member
            members = zip_members(file, SOURCE, self._budget.check, skip, after_member)
            self._add_archive(members, SOURCE, "", len(compressions) + 1)

        if not compressions:
            add(self._source)
            return
        if not checkpoints.place.is_spooled:
            stream = self._open_at_checkpoint(compressions)
            self._tree.write(SPOOL, self._with_checkpoints(stream), stream.position)
            checkpoints.spooled()
        with (self._tree.folder / SPOOL).open("rb") as spool:
            add(spool)

    def _unpack(self, stream: Stream, path: str, depth: int, layers: int = 0) -> None:
        """Extract `stream` to `path`.

        `depth` counts all archives and compressions around it, and `layers` only the compressions
        of `path` itself.
        """
        kind = _detect_format(stream, depth)
        if kind is None:
            self._tree.add_file(path, self._reporting(stream))
            if layers:
                self._found.compression_layers[path] = layers
            return
        tick = self._checkpoints.tick
        if kind in DECODERS:
            content = self._metered(decoded(stream, kind), stream.name)
            self._unpack(content, path, depth + 1, layers + 1)
        elif kind == "tar":
            self._add_archive(tar_members(stream, tick), stream.name, path, depth + 1)
        else:
            # A zip's directory is at its end, so a nested zip must be written to disk first.
            with tempfile.TemporaryFile(dir=self._tree.folder) as file:
                for chunk in self._reporting(stream):
                    self._budget.spend(size=len(chunk))
                    file.write(chunk)
                members = zip_members(file, stream.name, self._budget.check, 0, tick)
                self._add_archive(members, stream.name, path, depth + 1)

    def _add_archive(self, members: Iterable[Member], name: str, root: str, depth: int) -> None:
        if root:
            self._tree.add_new_folder(root)
        files_before, links = (len(self._found.files), {}) if root else (0, self._found.links)
        for member in members:
            self._budget.spend(members=1)
            self._add_member(member, root, depth, links)
        for path in links:
            self._add_link(path, self._linked_file(path, links))
        if len(self._found.files) == files_before:
            raise empty_archive_error(name)
        self._found.nested_archives[root] = None

    def _add_member(self, member: Member, root: str, depth: int, links: dict[str, str]) -> None:
        name = quoted(posixpath.join(root, "") + member.name)
        parts = safe_parts(member, name)
        path = posixpath.join(root, *parts)
        self._check_outside_nested_archives(root, parts)
        content = self._metered(member.chunks, name)
        if member.kind == "special":
            raise bad_member_error(name, "is a device, a FIFO or another special file")
        if is_macos_metadata(parts, content):
            discard(content)
        elif member.kind == "folder":
            self._tree.add_folder(path)
        elif member.kind == "file":
            self._budget.check(0, member.size)
            self._unpack(content, path, depth)
        elif path in links:
            raise name_clash_error(path)
        else:
            self._tree.add_folder(posixpath.dirname(path))
            links[path] = posixpath.join(root, link_target(member, parts, name))

    def _check_outside_nested_archives(self, root: str, parts: list[str]) -> None:
        """A nested archive was a file, so no other member may treat it as a folder."""
        for part in parts:
            root = posixpath.join(root, part)
            if root in self._found.nested_archives:
                raise name_clash_error(root)

    def _linked_file(self, path: str, links: dict[str, str]) -> str:
        original = path
        for _ in range(_MAX_LINK_HOPS):
            original = links.get(original, original)
        if original not in self._found.files and original not in self._found.nested_archives:
            problem = f"is a link to {quoted(links[path])}, which is not a file in the archive"
            raise bad_member_error(quoted(path), problem)
        return original

    def _add_link(self, path: str, original: str) -> None:
        """Hard-link a file, or each file that was extracted from a nested archive."""
        if original in self._found.folders:
            self._tree.add_new_folder(path)
            for name in os.listdir(self._tree.root / original):
                self._budget.spend(members=1)
                self._add_link(f"{path}/{name}", f"{original}/{name}")
            return
        self._tree.add_link(path, original)
        if original in self._found.compression_layers:
            self._found.compression_layers[path] = self._found.compression_layers[original]

    def _renames(self) -> list[tuple[str, str]]:
        """Plan the removal of suffixes such as .gz. Doing it last makes member order irrelevant."""
        renames, is_taken = [], dict[str, bool]()
        for path, layers in sorted(self._found.compression_layers.items()):
            bare = without_suffixes(path, layers)
            if not is_taken.get(bare, os.path.lexists(self._tree.root / bare)):
                renames.append((path, bare))
                is_taken |= {path: False, bare: True}
        return renames

    def _source_from(self, offset: int) -> Stream:
        chunks = read_range(self._source, offset, self._size - offset)
        return Stream(
            _call_per_chunk(self._checkpoints.tick, self._reporting(chunks)), SOURCE, offset
        )

    def _metered(self, chunks: Iterable[bytes], name: str, position: int = 0) -> Stream:
        """Wrap a nesting level's chunks, to count them against the budget and allow preemption."""
        return Stream(
            _call_per_chunk(self._checkpoints.tick, self._budget.metered(chunks)), name, position
        )

    def _with_checkpoints(self, stream: Stream) -> Iterator[bytes]:
        """Yield a stream that becomes one file, marking each chunk's end as a resume point."""
        for chunk in stream:
            yield chunk
            self._checkpoints.reached(stream.position)

    def _reporting(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        return _call_per_chunk(self._report, chunks)

    def _report(self) -> None:
        """Report the position in the source, since only the source's size is known in advance."""
        advance = max(0, self._source.tell() - self._reported_bytes)
        self._reported_bytes += advance
        self._progress.advance(advance)


def _call_per_chunk(call: Callable[[], None], chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        call()
        yield chunk


def _detect_format(stream: Stream, depth: int) -> str | None:
    """Return "tar", "zip" or a compression's name, or None for plain data."""
    kind = recognise(stream)
    if kind and depth >= MAX_NESTING:
        raise UnpackError(
            f"{stream.name} is nested more than {MAX_NESTING} levels deep. "
            "Make the archive again with fewer levels."
        )
    if kind and kind not in ("tar", "zip", *DECODERS):
        raise UnpackError(
            f"{stream.name} is a {kind} archive, which is not supported. "
            "Unpack it yourself, or pack it again as a tar or a zip."
        )
    return kind
