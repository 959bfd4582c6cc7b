"""Turning a packed file into a folder of plain files: whole or not at all, and within limits."""

import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from longhaul.durable import flush
from longhaul.errors import LonghaulError
from longhaul.fetch.archives import Member, quoted, recognise, tar_members, zip_members
from longhaul.fetch.compression import DECODERS, Stream, decoded, discard, read_range
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.progress import Progress

MAX_NESTING = 8
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 1024
MAX_PATH_PARTS = 100

_ATTEMPT_PREFIX = "decompress-"
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_COMPRESSION_SUFFIXES = {".gz", ".gzip", ".bgz", ".bz2", ".bzip2", ".xz", ".zst", ".zstd"}
_EMPTY_TAR = bytes(10240)
_FLUSH_THREADS = 8
_MAX_LINK_HOPS = 40
_SOURCE = "the file"


def is_packed(path: Path) -> bool:
    """Whether the content is an archive or compressed, even if damaged or unsupported."""
    with path.open("rb") as file:
        return recognise(Stream(iter(lambda: file.read(4096), b""), _SOURCE)) is not None


def decompress(
    source: Path,
    target: Path,
    work: Path,
    *,
    label: str,
    max_bytes: int | None = None,
    max_members: int = 1_000_000,
    guard: Callable[[], None] | None = None,
) -> dict[str, str]:
    """Unpack `source`, and all that is packed inside it, as the folder `target`.

    Returns each file's sha256 by its path relative to `target`. The files are gathered in `work`,
    which must be on the same file system and serve one call at a time. `guard` runs just before
    `target` is replaced, and raises to prevent it. `label` is the config key that errors name.
    """
    size = source.stat().st_size
    if max_bytes is None:
        max_bytes = max(2**30, 1000 * size)
    budget = _Budget(label, max_bytes, max_members)
    with _fresh_folder(work) as attempt:
        tree = _Tree(attempt / "files", budget)
        with source.open("rb") as file, Progress(f"{label}: decompressing", size, "B") as progress:
            try:
                _Unpacker(file, tree, budget, progress).unpack_source(size)
            except LonghaulError as error:
                raise LonghaulError(f"{label}: {error}") from None
        tree.flush()
        if guard:
            guard()
        _replace_folder(tree.root, target, attempt / "replaced")
    return dict(sorted(tree.digests.items()))


@contextmanager
def _fresh_folder(work: Path) -> Iterator[Path]:
    work.mkdir(parents=True, exist_ok=True)
    for leftover in list(work.glob(f"{_ATTEMPT_PREFIX}*")):
        # Renamed first, so that an owner who still runs cannot publish a half-deleted tree.
        with suppress(OSError):
            shutil.rmtree(leftover.rename(_attempt_name(work)), ignore_errors=True)
    attempt = _attempt_name(work)
    attempt.mkdir()
    try:
        yield attempt
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


def _attempt_name(work: Path) -> Path:
    return work / f"{_ATTEMPT_PREFIX}{uuid.uuid4().hex[:12]}"


def _replace_folder(new: Path, target: Path, aside: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        target.rename(aside)
    try:
        new.rename(target)
    except BaseException:
        with suppress(OSError):
            aside.rename(target)
        raise
    flush(target.parent)


@dataclass
class _Budget:
    """What all the levels of nesting have used, against the limits."""

    label: str
    max_bytes: int
    max_members: int
    written_bytes: int = 0
    passed_bytes: int = 0
    members: int = 0

    def expect(self, members: int, size: int) -> None:
        """Refuse now if this much more would not fit."""
        if self.members + members > self.max_members:
            raise self.too_many_members()
        if self.written_bytes + size > self.max_bytes:
            raise self._too_large()

    def spend(self, members: int = 0, size: int = 0) -> None:
        self.expect(members, size)
        self.members += members
        self.written_bytes += size

    def passing(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Bound what goes from one level to the next: endless padding would never be written."""
        for chunk in chunks:
            self.passed_bytes += len(chunk)
            headers_and_padding = 2**24 + 2**16 * self.members
            if self.passed_bytes > MAX_NESTING * self.max_bytes + headers_and_padding:
                raise self._too_large()
            yield chunk

    def too_many_members(self) -> LonghaulError:
        return LonghaulError(
            f"{_SOURCE} holds more than the limit of {self.max_members:,} members. "
            f"If you trust it, raise {self.label}.max_members."
        )

    def _too_large(self) -> LonghaulError:
        return LonghaulError(
            f"{_SOURCE} expands to more than the limit of {self.max_bytes / 1e9:.4g} GB "
            f"({self.max_bytes:,} bytes). If you trust it, raise {self.label}.max_expanded_gb."
        )


class _Tree:
    """The folder being built. Paths are relative and checked; none is ever written twice."""

    def __init__(self, root: Path, budget: _Budget) -> None:
        root.mkdir()
        self.root = root
        self.digests: dict[str, str] = {}
        self.folders = {""}
        self._budget = budget

    def add_folder(self, path: str) -> None:
        if path in self.folders:
            return
        with self._creating(path) as folder:
            folder.mkdir()
        self.folders.add(path)
        # Folders that a name merely implies are not members, but cost as much.
        if len(self.folders) > self._budget.max_members + MAX_PATH_PARTS:
            raise self._budget.too_many_members()

    def add_new_folder(self, path: str) -> None:
        if path in self.folders:
            raise _clash(path)
        self.add_folder(path)

    def add_file(self, path: str, chunks: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        with self._creating(path) as new, new.open("xb") as file:
            for chunk in chunks:
                self._budget.spend(size=len(chunk))
                digest.update(chunk)
                file.write(chunk)
        self.digests[path] = digest.hexdigest()

    def add_link(self, path: str, original: str) -> None:
        try:
            with self._creating(path) as new:
                os.link(self.root / original, new)
            self.digests[path] = self.digests[original]
        except OSError:  # Some file systems have no hard links, and all limit their number.
            with (self.root / original).open("rb") as file:
                self.add_file(path, read_range(file, 0, file.seek(0, os.SEEK_END)))

    def rename_if_free(self, path: str, new_path: str) -> None:
        if not os.path.lexists(self.root / new_path):
            (self.root / path).rename(self.root / new_path)
            self.digests[new_path] = self.digests.pop(path)

    def flush(self) -> None:
        paths = [*self.digests, *self.folders]

        def flush_share(first: int) -> None:
            for path in paths[first::_FLUSH_THREADS]:
                flush(self.root / path)

        # Each flush is a wait for the disk, which can serve several at once.
        with ThreadPoolExecutor(_FLUSH_THREADS) as pool:
            list(pool.map(flush_share, range(min(_FLUSH_THREADS, len(paths)))))

    @contextmanager
    def _creating(self, path: str) -> Iterator[Path]:
        _check_length(path)
        self.add_folder(posixpath.dirname(path))
        try:
            yield self.root / path
        except FileExistsError:
            raise _clash(path) from None


class _Unpacker:
    """Walks down through the layers of packing, and puts what is plain into the tree."""

    def __init__(self, source: BinaryIO, tree: _Tree, budget: _Budget, progress: Progress) -> None:
        self._source, self._tree, self._budget, self._progress = source, tree, budget, progress
        self._reported_bytes = 0
        self._compression_layers: dict[str, int] = {}
        self._nested_archives: set[str] = set()

    def unpack_source(self, size: int) -> None:
        stream = Stream(read_range(self._source, 0, size), _SOURCE)
        if not recognise(stream):
            raise LonghaulError(
                f"{_SOURCE} is empty, cut off, or not a tar, zip, gz, bz2, xz or zst. "
                "Check that its source is the file that you mean."
            )
        self._unpack(stream, "", depth=0)
        # Suffixes go last, so that the order of the members cannot decide who gets a name.
        for path, layers in sorted(self._compression_layers.items()):
            self._tree.rename_if_free(path, _without_suffixes(path, layers))

    def _unpack(self, stream: Stream, path: str, depth: int, layers: int = 0) -> None:
        """`depth` counts all the packing around `stream`; `layers`, the compressions of `path`."""
        packing = recognise(stream)
        if packing is None:
            self._add_plain(stream, path, layers)
            return
        if depth >= MAX_NESTING:
            raise LonghaulError(
                f"{stream.name} is nested more than {MAX_NESTING} levels deep. "
                "Make the archive again with fewer levels."
            )
        if depth:
            stream = Stream(self._budget.passing(stream), stream.name)
        if packing in DECODERS:
            content = Stream(decoded(stream, packing), stream.name)
            self._unpack(content, path, depth + 1, layers + 1)
        elif packing == "tar":
            self._add_archive(tar_members(stream), stream.name, path, depth + 1)
        elif packing == "zip":
            with self._seekable(stream, depth) as file:
                members = zip_members(file, stream.name, self._budget.expect)
                self._add_archive(members, stream.name, path, depth + 1)
        else:
            raise LonghaulError(
                f"{stream.name} is a {packing} archive, which is not supported. "
                "Unpack it yourself, or pack it again as a tar or a zip."
            )

    def _add_plain(self, stream: Stream, path: str, layers: int) -> None:
        # Inside an archive these zeros may well be data; as a whole download they are not.
        if not path and stream.peek(len(_EMPTY_TAR) + 1) == _EMPTY_TAR:
            raise _empty(stream.name)
        self._tree.add_file(path or SINGLE_MEMBER, self._reporting(stream))
        if path and layers:
            self._compression_layers[path] = layers

    @contextmanager
    def _seekable(self, stream: Stream, depth: int) -> Iterator[BinaryIO]:
        """A zip is read from its end, so a nested one has to be written out first."""
        if not depth:
            yield self._source
            return
        with tempfile.TemporaryFile(dir=self._tree.root.parent) as file:
            for chunk in self._reporting(stream):
                self._budget.spend(size=len(chunk))
                file.write(chunk)
            yield file

    def _add_archive(self, members: Iterable[Member], name: str, root: str, depth: int) -> None:
        if root:
            self._tree.add_new_folder(root)
        files_before = len(self._tree.digests)
        links: dict[str, str] = {}
        for member in members:
            self._budget.spend(members=1)
            self._add_member(member, root, depth, links)
        for path in links:
            self._add_link(path, self._linked_file(path, links))
        if len(self._tree.digests) == files_before:
            raise _empty(name)
        self._nested_archives.add(root)

    def _add_member(self, member: Member, root: str, depth: int, links: dict[str, str]) -> None:
        name = quoted(posixpath.join(root, "") + member.name)
        parts = _safe_parts(member, name)
        path = posixpath.join(root, *parts)
        self._check_outside_nested_archives(root, parts)
        content = Stream(member.chunks, name)
        if member.kind == "special":
            raise _refused(name, "is a device, a FIFO or another special file")
        if _is_macos_litter(parts, content):
            discard(self._budget.passing(content))
        elif member.kind == "folder":
            self._tree.add_folder(path)
        elif member.kind == "file":
            self._budget.expect(0, member.size)
            self._unpack(content, path, depth)
        elif path in links:
            raise _clash(path)
        else:
            self._tree.add_folder(posixpath.dirname(path))
            links[path] = posixpath.join(root, _link_target(member, parts, name))

    def _check_outside_nested_archives(self, root: str, parts: list[str]) -> None:
        """A nested archive was a file, so no other member may treat it as a folder."""
        for part in parts:
            root = posixpath.join(root, part)
            if root in self._nested_archives:
                raise _clash(root)

    def _linked_file(self, path: str, links: dict[str, str]) -> str:
        original = path
        for _ in range(_MAX_LINK_HOPS):
            original = links.get(original, original)
        if original not in self._tree.digests and original not in self._nested_archives:
            fault = f"is a link to {quoted(links[path])}, which is not a file in the archive"
            raise _refused(quoted(path), fault)
        return original

    def _add_link(self, path: str, original: str) -> None:
        """Give a second name to a file, or to each file that came out of a nested archive."""
        if original in self._tree.folders:
            self._tree.add_new_folder(path)
            for name in os.listdir(self._tree.root / original):
                self._budget.spend(members=1)
                self._add_link(f"{path}/{name}", f"{original}/{name}")
            return
        self._tree.add_link(path, original)
        if original in self._compression_layers:
            self._compression_layers[path] = self._compression_layers[original]

    def _reporting(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Progress is the position in the source, since only its size is known beforehand."""
        for chunk in chunks:
            advance = max(0, self._source.tell() - self._reported_bytes)
            self._reported_bytes += advance
            self._progress.advance(advance)
            yield chunk


def _with_slashes(path: str) -> str:
    """Some Windows tools separate folders by backslashes."""
    return path.replace("\\", "/")


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:/", path))


def _safe_parts(member: Member, name: str) -> list[str]:
    path = _with_slashes(member.name)
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if _is_absolute(path) or ".." in parts:
        raise _refused(name, "could land outside its folder")
    if "\0" in path or not (parts or member.kind == "folder"):
        raise _refused(name, "is not a valid file name")
    _check_length("/".join(parts))
    return parts


def _link_target(member: Member, parts: list[str], name: str) -> str:
    """Where a link points, relative to its archive. Only a symlink starts from its own folder."""
    link = _with_slashes(member.link)
    start = parts[:-1] if member.kind == "symlink" else []
    target = posixpath.normpath(posixpath.join(*start, link))
    if _is_absolute(link) or target.partition("/")[0] == "..":
        raise _refused(name, f"is a link to {quoted(member.link)}, outside its archive")
    _check_length(target)
    return target


def _check_length(path: str) -> None:
    encoded = path.encode()
    parts = encoded.split(b"/")
    if (
        len(encoded) > MAX_PATH_BYTES
        or len(parts) > MAX_PATH_PARTS
        or max(map(len, parts)) > MAX_NAME_BYTES
    ):
        raise LonghaulError(
            f"the name {quoted(path)} is too long: the limits are {MAX_NAME_BYTES} bytes a part, "
            f"{MAX_PATH_PARTS} parts and {MAX_PATH_BYTES} bytes in all. "
            "Make the archive again with a shorter name."
        )


def _is_macos_litter(parts: list[str], content: Stream) -> bool:
    if "__MACOSX" in parts:
        return True
    return bool(parts) and parts[-1].startswith("._") and content.peek(4) == _APPLE_DOUBLE


def _without_suffixes(path: str, layers: int) -> str:
    for _ in range(layers):
        stem, suffix = posixpath.splitext(path)
        if suffix.lower() in _COMPRESSION_SUFFIXES:
            path = stem
    return path


def _refused(name: str, fault: str) -> LonghaulError:
    return LonghaulError(f"the member {name} {fault}. Make the archive again without it.")


def _clash(path: str) -> LonghaulError:
    return LonghaulError(
        f"the name {quoted(path)} is used twice, by duplicate members or by a file and a folder. "
        "Make the archive again with distinct names."
    )


def _empty(name: str) -> LonghaulError:
    return LonghaulError(
        f"{name} is an empty archive: it holds no files. Get a copy that holds the data."
    )
