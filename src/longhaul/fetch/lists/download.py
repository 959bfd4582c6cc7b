"""Downloading a list's files into packs, and never a file that the store already holds."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longhaul.errors import LonghaulError, listed_faults
from longhaul.fetch.addresses import is_named_gzip
from longhaul.fetch.checksums import Expected, Tally
from longhaul.fetch.lists.journal import JOURNAL_PATTERN, Journals, read_journal
from longhaul.fetch.lists.lanes import Lanes
from longhaul.fetch.lists.packs import (
    INDEX_PATTERN,
    Held,
    Pack,
    link_pack,
    pack_path,
    read_pack,
    write_pack,
)
from longhaul.fetch.lists.reading import Listed
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.settings import RETRIES, TIMEOUT_S
from longhaul.fetch.sources import Sources
from longhaul.fetch.tokens import Token
from longhaul.pacing import Pace, Paused
from longhaul.progress import Progress

FILES_PER_PACK = 1024
# It goes on this far past the allowance, so that one run names a few dead addresses, and keeps
# the rest; and no further, so that a list of nothing else fails soon.
FAULTS_BORNE = 20
IN_MEMORY_BYTES = 4 << 20


@dataclass(frozen=True)
class Asking:
    """How to treat the servers."""

    connections: int
    retries: int = RETRIES
    timeout_s: float = TIMEOUT_S
    token: Token | None = None


class ListDownload:
    """Fills `folder` with packs. `work` is its own, and outlasts a kill."""

    def __init__(
        self,
        files: Sequence[Listed],
        folder: Path,
        work: Path,
        *,
        label: str,
        guard: Callable[[], None] = lambda: None,
        pace: Pace | None = None,
    ) -> None:
        self._folder, self._work, self._label = folder, work, label
        self._guard, self._pace = guard, pace or Pace()
        self._runs = [files[n : n + FILES_PER_PACK] for n in range(0, len(files), FILES_PER_PACK)]
        self._pack_of = {listed.name: n // FILES_PER_PACK for n, listed in enumerate(files)}
        self._held: dict[str, Held] = {}
        self._packs: dict[int, Pack] = {}
        self._journals = Journals(work)
        self.faults: dict[str, str] = {}
        self.fetched = 0

    def adopt(self, folder: Path, work: Path) -> None:
        """Take what serves from any list's download, finished or not. Its own comes first."""
        for index in sorted(folder.glob(INDEX_PATTERN)):
            if pack := read_pack(index):
                self._adopt_pack(pack)
        for journal in sorted(work.glob(JOURNAL_PATTERN)):
            self._held |= read_journal(journal, self._pack_of.keys() - self._held.keys())

    def run(self, asking: Asking, allow_missing: int = 0) -> list[Pack]:
        wanted = [listed for run in self._runs for listed in run if listed.name not in self._held]
        self._pace.begin(self._done, "files")
        with closing(self._journals):
            self._fetch(wanted, asking, allow_missing + FAULTS_BORNE)
            self.faults = {name: self.faults[name] for name in self._pack_of if name in self.faults}
            if len(self.faults) > allow_missing or not self._held:
                raise self._failure(allow_missing)
            # Packs that lack a file come last, since a failed task's next run asks for it again.
            for number in range(len(self._runs)):
                if number not in self._packs:
                    self._write(number)
        return [self._packs[number] for number in range(len(self._runs))]

    @property
    def _done(self) -> int:
        """Packing counts too, as it can be all that an attempt has left to do."""
        return len(self._held) + len(self._packs)

    def _adopt_pack(self, pack: Pack) -> None:
        number = self._pack_of.get(next(iter(pack.files)))
        if number is not None and number not in self._packs and self._is_run(pack, number):
            path = pack_path(self._folder, number)
            self._packs[number] = pack = pack if pack.path == path else link_pack(pack, path)
        for name, file in pack.files.items():
            if isinstance(file, Held) and name in self._pack_of:
                self._held.setdefault(name, file)

    def _is_run(self, pack: Pack, number: int) -> bool:
        return (
            pack.path.name == pack_path(self._folder, number).name
            and pack.is_complete
            and list(pack.files) == [listed.name for listed in self._runs[number]]
        )

    def _fetch(self, wanted: list[Listed], asking: Asking, most_faults: int) -> None:
        lacking = Counter(self._pack_of[listed.name] for listed in wanted)
        for number in range(len(self._runs)):
            if number not in self._packs and not lacking[number]:
                self._write(number)
        connect = partial(Sources, asking.token, asking.timeout_s, None)
        lanes = Lanes(
            wanted, self._get, connect, connections=asking.connections, retries=asking.retries
        )
        try:
            with lanes, Progress(self._label, len(self._pack_of), "files", len(self._held)) as bar:
                for listed, result in lanes.results(self._stop_if_told):
                    self._note([(listed, result)])
                    bar.advance()
                    if len(self.faults) > most_faults:
                        break
                    number = self._pack_of[listed.name]
                    lacking[number] -= isinstance(result, Held)
                    if not lacking[number]:
                        self._write(number)
        finally:
            self._note(lanes.late_results())

    def _note(self, results: Iterable[tuple[Listed, Held | str]]) -> None:
        for listed, result in results:
            if isinstance(result, str):
                self.faults[listed.name] = result
            else:
                self._held[listed.name] = result
                self.fetched += 1
        self._pace.kept(self._done)

    def _get(self, sources: Sources, listed: Listed) -> Held:
        tally = Tally(Expected())
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(self._work)) as content:
            with sources.open(listed.url, None, decode=not is_named_gzip(listed.name)) as body:
                for chunk in body.chunks:
                    tally.add(chunk)
                    content.write(chunk)
            if fault := tally.fault():
                raise WrongBytesError(fault)
            if body.version.size is None and not body.marks_its_end:
                raise MirrorError("the server gives no length, so a cut would go unseen.")
            if body.version.size not in (None, tally.size):
                raise TransientError("the transfer was cut short. Run again.")
            content.seek(0)
            number = self._pack_of[listed.name]
            return self._journals.append(number, listed.name, content, tally.size, tally.sha256)

    def _write(self, number: int) -> None:
        names = [listed.name for listed in self._runs[number]]
        files = [(name, self._held.get(name) or self.faults[name]) for name in names]
        path, first = pack_path(self._folder, number), number * FILES_PER_PACK + 1
        self._packs[number] = write_pack(path, first, files, self._guard, self._stop_if_told)
        self._journals.discard(number)
        self._pace.kept(self._done)

    def _stop_if_told(self) -> None:
        if self._pace.must_stop():
            raise Paused

    def _failure(self, allow_missing: int) -> LonghaulError:
        unasked = len(self._pack_of) - len(self._held) - len(self.faults)
        rest = f" ({unasked:,} are still to try)" if unasked else ""
        return LonghaulError(
            f"{self._label}: {len(self.faults):,} of the list's {len(self._pack_of):,} files "
            f"cannot be fetched{rest}, and allow_missing is {allow_missing}. Run again later, "
            "correct the list, or raise the dataset's allow_missing; what has come is kept."
            + listed_faults([f"{name}: {cause}" for name, cause in self.faults.items()])
        )
