"""Downloads a list's files into packs, reusing any file that is already in the store."""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from longhaul.errors import LonghaulError, format_problems
from longhaul.fetch.addresses import is_named_gzip
from longhaul.fetch.checksums import CHUNK_BYTES, Expected, Verifier
from longhaul.fetch.lists.journal import JOURNAL_PATTERN, Journals, read_journal
from longhaul.fetch.lists.packs import (
    INDEX_PATTERN,
    Pack,
    StoredFile,
    link_pack,
    pack_path,
    read_pack,
    write_pack,
)
from longhaul.fetch.lists.pool import DownloadPool
from longhaul.fetch.lists.reading import ListEntry
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.settings import RETRIES, TIMEOUT_S
from longhaul.fetch.sources import Sources
from longhaul.fetch.tokens import Token
from longhaul.preemption import Paused, Preemption
from longhaul.progress import Progress

FILES_PER_PACK = 1024
# How many failures beyond allow_missing to tolerate before stopping. One run can then report
# several dead URLs and keep the other files, while a list of only dead URLs fails early.
EXTRA_FAILURES = 20
IN_MEMORY_BYTES = 4 << 20


@dataclass(frozen=True)
class ConnectionOptions:
    """The connection settings of a list's download."""

    connections: int
    retries: int = RETRIES
    timeout_s: float = TIMEOUT_S
    token: Token | None = None


class _IncompleteError(Exception):
    """A file of the pack that is being written has failed."""


class _TooManyFailuresError(Exception):
    """The rest of the list is not worth trying."""


class ListDownload:
    """Fills `folder` with packs. `work` is for this download only, and survives a kill."""

    def __init__(
        self,
        files: Sequence[ListEntry],
        folder: Path,
        work: Path,
        *,
        label: str,
        guard: Callable[[], None] = lambda: None,
        preemption: Preemption | None = None,
    ) -> None:
        self._folder, self._work, self._label = folder, work, label
        self._guard, self._preemption = guard, preemption or Preemption()
        self._groups = [files[n : n + FILES_PER_PACK] for n in range(0, len(files), FILES_PER_PACK)]
        self._pack_of = {entry.name: n // FILES_PER_PACK for n, entry in enumerate(files)}
        self._stored: dict[str, StoredFile] = {}
        self._packs: dict[int, Pack] = {}
        self._journals = Journals(work)
        self.failures: dict[str, str] = {}
        self.fetched = 0

    def adopt(self, folder: Path, work: Path) -> None:
        """Reuse files from any list's download, finished or not. Pass this one's own first."""
        for index in sorted(folder.glob(INDEX_PATTERN)):
            if pack := read_pack(index):
                self._adopt_pack(pack)
        for journal in sorted(work.glob(JOURNAL_PATTERN)):
            self._stored |= read_journal(journal, self._pack_of.keys() - self._stored.keys())

    def run(self, options: ConnectionOptions, allow_missing: int = 0) -> list[Pack]:
        wanted = [
            entry for group in self._groups for entry in group if entry.name not in self._stored
        ]
        self._preemption.begin(self._done, "files")
        with closing(self._journals):
            self._fetch(wanted, options, allow_missing + EXTRA_FAILURES)
            self.failures = {
                name: self.failures[name] for name in self._pack_of if name in self.failures
            }
            if len(self.failures) > allow_missing or not self._stored:
                raise self._failure(allow_missing)
            # Incomplete packs are written only now: had the task failed, its next run would retry
            # their files.
            for number in range(len(self._groups)):
                if number not in self._packs:
                    self._write(number)
        return [self._packs[number] for number in range(len(self._groups))]

    @property
    def _done(self) -> int:
        """The progress count. It includes packs, since packing may be all that is left to do."""
        return len(self._stored) + len(self._packs)

    def _adopt_pack(self, pack: Pack) -> None:
        number = self._pack_of.get(next(iter(pack.files)))
        if number is not None and number not in self._packs and self._matches_group(pack, number):
            path = pack_path(self._folder, number)
            self._packs[number] = pack = pack if pack.path == path else link_pack(pack, path)
        for name, file in pack.files.items():
            if isinstance(file, StoredFile) and name in self._pack_of:
                self._stored.setdefault(name, file)

    def _matches_group(self, pack: Pack, number: int) -> bool:
        return (
            pack.path.name == pack_path(self._folder, number).name
            and pack.is_complete
            and list(pack.files) == [entry.name for entry in self._groups[number]]
        )

    def _fetch(
        self, wanted: list[ListEntry], options: ConnectionOptions, max_failures: int
    ) -> None:
        missing = Counter(self._pack_of[entry.name] for entry in wanted)
        for number in range(len(self._groups)):
            if number not in self._packs and not missing[number]:
                self._write(number)
        connect = partial(Sources, options.token, options.timeout_s, None)
        pool = DownloadPool(
            wanted, self._get, connect, connections=options.connections, retries=options.retries
        )
        try:
            with pool, Progress(self._label, len(self._pack_of), "files", len(self._stored)) as bar:

                def arrivals() -> Iterator[int]:
                    """Record each result, and yield the number of its pack."""
                    for entry, result in pool.results(self._raise_if_stopping):
                        self._record([(entry, result)])
                        bar.advance()
                        if len(self.failures) > max_failures:
                            raise _TooManyFailuresError
                        number = self._pack_of[entry.name]
                        missing[number] -= isinstance(result, StoredFile)
                        yield number

                with suppress(_TooManyFailuresError):
                    self._pack_on_arrival(arrivals(), missing)
        finally:
            self._record(pool.late_results())

    def _pack_on_arrival(self, arrivals: Iterator[int], missing: Counter[int]) -> None:
        """Write one pack after another while its files arrive, so that little is left at the end.

        Any other pack is written as soon as it is complete, since hosts differ in speed.
        """

        def write_if_complete(number: int) -> None:
            if not missing[number]:
                self._write(number)

        def arriving(number: int) -> Iterator[tuple[str, StoredFile]]:
            for entry in self._groups[number]:
                while entry.name not in self._stored:
                    if entry.name in self.failures:
                        raise _IncompleteError
                    if (other := next(arrivals)) != number:
                        write_if_complete(other)
                yield entry.name, self._stored[entry.name]

        for number in range(len(self._groups)):
            if number not in self._packs:
                with suppress(_IncompleteError):
                    self._write(number, arriving(number))
        for number in arrivals:
            write_if_complete(number)

    def _record(self, results: Iterable[tuple[ListEntry, StoredFile | str]]) -> None:
        for entry, result in results:
            if isinstance(result, str):
                self.failures[entry.name] = result
            else:
                self._stored[entry.name] = result
                self.fetched += 1
        self._preemption.saved(self._done)

    def _get(self, sources: Sources, entry: ListEntry) -> StoredFile:
        verifier = Verifier(Expected())
        with closing(_Buffer(self._work)) as content:
            with sources.open(entry.url, None, decode=not is_named_gzip(entry.name)) as body:
                for chunk in body.chunks:
                    verifier.add(chunk)
                    content.add(chunk)
            if problem := verifier.problem():
                raise WrongBytesError(problem)
            if body.version.size is None and not body.is_delimited:
                raise MirrorError("the server gives no length, so truncation would go unnoticed.")
            if body.version.size not in (None, verifier.size):
                raise TransientError("the transfer was cut short. Run again.")
            number = self._pack_of[entry.name]
            return self._journals.append(
                number, entry.name, content.chunks(), verifier.size, verifier.sha256
            )

    def _write(self, number: int, files: Iterable[tuple[str, StoredFile | str]] = ()) -> None:
        names = [entry.name for entry in self._groups[number]]
        files = files or [(name, self._stored.get(name) or self.failures[name]) for name in names]
        path, first = pack_path(self._folder, number), number * FILES_PER_PACK + 1
        self._packs[number] = write_pack(path, first, files, self._guard, self._raise_if_stopping)
        self._journals.discard(number)
        self._preemption.saved(self._done)

    def _raise_if_stopping(self) -> None:
        if self._preemption.should_stop():
            raise Paused

    def _failure(self, allow_missing: int) -> LonghaulError:
        untried = len(self._pack_of) - len(self._stored) - len(self.failures)
        rest = f" ({untried:,} are still to try)" if untried else ""
        return LonghaulError(
            f"{self._label}: {len(self.failures):,} of the list's {len(self._pack_of):,} files "
            f"cannot be fetched{rest}, and allow_missing is {allow_missing}. Run again later, "
            "correct the list, or raise the dataset's allow_missing; downloaded files are kept."
            + format_problems([f"{name}: {cause}" for name, cause in self.failures.items()])
        )


class _Buffer:
    """Holds a file's chunks, in a temporary file once they are too many.

    SpooledTemporaryFile would copy a small file twice, which takes twice as long as its sha256.
    """

    def __init__(self, work: Path) -> None:
        self._work, self._size = work, 0
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += sys.getsizeof(chunk)
        if self._size > IN_MEMORY_BYTES:
            self._file = self._file or tempfile.TemporaryFile(dir=self._work)  # noqa: SIM115
            self._file.writelines(self._chunks)
            self._chunks.clear()

    def chunks(self) -> Iterable[bytes]:
        if self._file is None:
            return self._chunks
        self._file.seek(0)
        return iter(partial(self._file.read, CHUNK_BYTES), b"")

    def close(self) -> None:
        if self._file:
            self._file.close()
