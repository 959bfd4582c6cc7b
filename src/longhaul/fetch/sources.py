"""Opens an http(s), doi:, file:// or fsspec URL through the matching source."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from longhaul.fetch.addresses import is_doi, is_local, origin
from longhaul.fetch.file_source import open_file
from longhaul.fetch.http_source import HttpSource
from longhaul.fetch.interruptible import call_interruptibly
from longhaul.fetch.resuming import Body, Resume
from longhaul.fetch.tokens import Token
from longhaul.preemption import Preemption

if TYPE_CHECKING:
    from longhaul.fetch.fsspec_source import FsspecSource

MAX_CONNECT_S = 10.0


class Sources:
    """The connections and cookies of one download. Use it as a context manager."""

    def __init__(
        self, token: Token | None, timeout_s: float, preemption: Preemption | None
    ) -> None:
        """If `preemption` is None, waits are not interruptible, and need no extra thread."""
        self._preemption, self._timeouts_s = (
            preemption,
            (min(timeout_s, MAX_CONNECT_S), timeout_s),
        )
        self._http = HttpSource(token, self._timeouts_s, preemption)
        self._resolved: dict[str, str] = {}

    def open(
        self, url: str, resume: Resume | None, *, decode: bool
    ) -> AbstractContextManager[Body]:
        """Open the rest of the file if the source can safely resume, or else the whole file.

        `decode` says whether to decode an HTTP `Content-Encoding`.
        """
        if origin(url):
            return self._http.open(url, resume, decode=decode)
        if is_doi(url):
            return self._http.open(self._resolve(url), resume, decode=decode)
        return nullcontext((open_file if is_local(url) else self._fsspec.open)(url, resume))

    # Pooch and fsspec are imported late, since most downloads need neither.

    def _resolve(self, url: str) -> str:
        from longhaul.fetch.doi import resolve

        if url not in self._resolved:
            self._resolved[url] = call_interruptibly(
                partial(resolve, url, self._timeouts_s), self._preemption
            )
        return self._resolved[url]

    @cached_property
    def _fsspec(self) -> "FsspecSource":
        from longhaul.fetch.fsspec_source import FsspecSource

        return FsspecSource(self._preemption)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()
