"""Downloads one file from its mirrors, verifies it, and moves it into place atomically."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import address_problem, is_named_gzip, public_address
from longhaul.fetch.checksums import Expected, Verifier
from longhaul.fetch.interruptible import sleep
from longhaul.fetch.mirrors import (
    Mirror,
    MirrorError,
    TransientError,
    WrongBytesError,
    describe_failure,
    next_mirror,
)
from longhaul.fetch.partial import PartialFile, read_state, resumable_bytes
from longhaul.fetch.settings import RETRIES, TIMEOUT_S
from longhaul.fetch.sources import Sources
from longhaul.fetch.tokens import read_token
from longhaul.fetch.transfer import BadResumeError, transfer
from longhaul.preemption import Paused, Preemption

__all__ = ["Downloaded", "Expected", "download"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Downloaded:
    sha256: str
    size: int
    url: str  # the mirror that served the file, without credentials or query


def download(
    urls: Sequence[str],
    target: Path,
    work: Path,
    expected: Expected,
    *,
    label: str,
    token_env: str | None = None,
    retries: int = RETRIES,
    timeout_s: float = TIMEOUT_S,
    guard: Callable[[], None] | None = None,
    preemption: Preemption | None = None,
) -> Downloaded:
    """Download the file that all of `urls` serve to `target`, resuming from `work`.

    `work` must be used for this file only, by one process at a time. `label` starts every error.
    `retries` is the number of attempts without progress that each mirror gets. `timeout_s` is the
    read timeout. `guard` is called just before the rename, and can raise to prevent it.

    A local disk error raises OSError, and a preemption raises `Paused`. Both keep the partial file.
    """
    _check_arguments(urls, label, retries, timeout_s)
    preemption = preemption or Preemption()
    preemption.begin(resumable_bytes(work, expected), "bytes")
    if target.exists():
        verifier = Verifier(expected)
        verifier.add_file(target, f"{label} (checking)", preemption)
        if not verifier.problem():
            durable.flush(target.parent)
            address = read_state(work).address or public_address(urls[0])
            return Downloaded(verifier.sha256, verifier.size, address)
        log.warning("%s: %s is not the expected file, so it is fetched again", label, target)

    token = read_token(token_env, urls[0], label) if token_env else None
    with (
        PartialFile(work, expected, label, preemption) as partial,
        Sources(token, timeout_s, preemption) as sources,
    ):
        if not partial.is_complete:
            try:
                _RetryLoop(partial, sources, expected, label, retries, preemption).fetch(urls)
            except Paused:
                partial.save()
                raise
        partial.publish(target, guard)
        return Downloaded(partial.verifier.sha256, partial.size, partial.state.address)


def _check_arguments(urls: Sequence[str], label: str, retries: int, timeout_s: float) -> None:
    if not urls:
        raise LonghaulError(f"{label}: there is no address to download from. Give a url.")
    for url in urls:
        if problem := address_problem(url):
            raise LonghaulError(f"{label}: {public_address(url)} {problem}")
    if retries < 0 or not timeout_s > 0:
        raise LonghaulError(f"{label}: retries must be 0 or more, and timeout_s more than 0.")


@dataclass
class _RetryLoop:
    """Tries the mirrors until `partial` holds the verified file."""

    partial: PartialFile
    sources: Sources
    expected: Expected
    label: str
    retries: int
    preemption: Preemption
    _max_size: int = 0

    def fetch(self, urls: Sequence[str]) -> None:
        self._max_size = self.partial.size
        mirrors = [Mirror(url) for url in urls]
        # Try the partial file's own mirror first, since another may have to start over.
        queue = sorted(mirrors, key=lambda mirror: not self.partial.is_from(mirror.url))
        while mirror := next_mirror(queue):
            if (wait_s := mirror.ready_at_s - monotonic()) > 0:
                log.info("%s: trying %s again in %.0f s", self.label, mirror.address, wait_s)
                sleep(wait_s, self.preemption)
            try:
                self._fetch_while_progressing(mirror)
            except MirrorError as error:
                log.info("%s: %s: %s", self.label, mirror.address, error)
                self._record_failure(mirror, error)
            else:
                return
        raise LonghaulError(f"{self.label}: {describe_failure(mirrors)}")

    def _record_failure(self, mirror: Mirror, error: MirrorError) -> None:
        if isinstance(error, BadResumeError) and not mirror.was_refetched:
            log.info("%s: that was a resumed file, so it is fetched again from zero", self.label)
            mirror.was_refetched = True
        elif isinstance(error, BadResumeError) and error.sources != {mirror.url}:
            mirror.postpone(TransientError(str(error)), self.retries, monotonic())
        elif isinstance(error, TransientError):
            mirror.postpone(error, self.retries, monotonic())
        else:
            mirror.give_up(str(error))

    def _fetch_while_progressing(self, mirror: Mirror) -> None:
        """Reconnect at once, without using up a retry, while each attempt makes progress."""
        partial = self.partial
        while True:
            size, restarts = partial.size, partial.restarts
            try:
                return self._attempt(mirror)
            except TransientError as error:
                partial.save()
                # Restarting from zero and failing at the same offset again is not progress.
                has_grown = partial.size > size and partial.restarts == restarts
                if partial.size > self._max_size:
                    self._max_size, mirror.failures = partial.size, 0
                elif not has_grown:
                    raise
                log.debug("%s: %s: %s", self.label, mirror.address, error)

    def _attempt(self, mirror: Mirror) -> None:
        """Make one request, or two if the meaning of `Content-Encoding: gzip` is in doubt.

        That header may describe the file itself, or a transport encoding that was not requested.
        The file name suggests which. If the result fails its pinned size or checksum, the other is
        tried.
        """
        is_gzip = is_named_gzip(mirror.address)
        decode = is_gzip if mirror.encoding_problem else not is_gzip
        if self.preemption.should_stop():
            raise Paused
        resume = self.partial.resume_from(mirror.url)
        with self.sources.open(mirror.url, resume, decode=decode) as body:
            try:
                return transfer(
                    mirror.url, body, self.partial, self.expected, self.label, self.preemption
                )
            except WrongBytesError as error:
                may_be_bad_resume = isinstance(error, BadResumeError) and not mirror.was_refetched
                if may_be_bad_resume or not body.is_encoded or self.expected == Expected():
                    raise
                if mirror.encoding_problem:
                    raise WrongBytesError(mirror.encoding_problem) from None
                mirror.encoding_problem = str(error)
        return self._attempt(mirror)
