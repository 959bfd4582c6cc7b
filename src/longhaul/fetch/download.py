"""Downloading one file from its mirrors, so that it appears whole and verified or not at all."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import address_fault, is_named_gzip, public_address
from longhaul.fetch.checksums import Expected, Tally
from longhaul.fetch.mirrors import (
    Mirror,
    MirrorError,
    TransientError,
    WrongBytesError,
    describe_failure,
    next_mirror,
)
from longhaul.fetch.partial import Partial, held_bytes, read_state
from longhaul.fetch.settings import RETRIES, TIMEOUT_S
from longhaul.fetch.sources import Sources
from longhaul.fetch.tokens import read_token
from longhaul.fetch.transfer import SpliceError, transfer
from longhaul.fetch.waiting import sleep
from longhaul.pacing import Pace, Paused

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
    pace: Pace | None = None,
) -> Downloaded:
    """Fetch the file that all of `urls` serve to `target`, going on from what `work` holds.

    `work` belongs to this one file, and to one process at a time. `label` starts every error.
    `retries` counts, for each mirror, the attempts that get no further. `timeout_s` is the longest
    silence. `guard` runs just before the rename, and raises to prevent it. A fault of the local
    disk comes out as OSError, and the partial file stays. It also stays when `pace` asks for a
    stop, which raises `Paused`.
    """
    _check_arguments(urls, label, retries, timeout_s)
    pace = pace or Pace()
    pace.begin(held_bytes(work, expected), "bytes")
    if target.exists():
        tally = Tally(expected)
        tally.add_file(target, f"{label} (checking)", pace)
        if not tally.fault():
            durable.flush(target.parent)
            address = read_state(work).address or public_address(urls[0])
            return Downloaded(tally.sha256, tally.size, address)
        log.warning("%s: %s is not the expected file, so it is fetched again", label, target)

    token = read_token(token_env, urls[0], label) if token_env else None
    with (
        Partial(work, expected, label, pace) as partial,
        Sources(token, timeout_s, pace) as sources,
    ):
        if not partial.is_whole:
            try:
                _Attempts(partial, sources, expected, label, retries, pace).fetch(urls)
            except Paused:
                partial.save()
                raise
        partial.publish(target, guard)
        return Downloaded(partial.tally.sha256, partial.size, partial.state.address)


def _check_arguments(urls: Sequence[str], label: str, retries: int, timeout_s: float) -> None:
    if not urls:
        raise LonghaulError(f"{label}: there is no address to download from. Give a url.")
    for url in urls:
        if fault := address_fault(url):
            raise LonghaulError(f"{label}: {public_address(url)} {fault}")
    if retries < 0 or not timeout_s > 0:
        raise LonghaulError(f"{label}: retries must be 0 or more, and timeout_s more than 0.")


@dataclass
class _Attempts:
    """Asks the mirrors until `partial` holds the verified file."""

    partial: Partial
    sources: Sources
    expected: Expected
    label: str
    retries: int
    pace: Pace
    _most_held: int = 0

    def fetch(self, urls: Sequence[str]) -> None:
        self._most_held = self.partial.size
        mirrors = [Mirror(url) for url in urls]
        # The partial's own mirror goes first, since another may have to start over.
        queue = sorted(mirrors, key=lambda mirror: not self.partial.is_from(mirror.url))
        while mirror := next_mirror(queue):
            if (wait_s := mirror.ready_at_s - monotonic()) > 0:
                log.info("%s: trying %s again in %.0f s", self.label, mirror.address, wait_s)
                sleep(wait_s, self.pace)
            try:
                self._while_advancing(mirror)
            except MirrorError as error:
                log.info("%s: %s: %s", self.label, mirror.address, error)
                self._account_for(mirror, error)
            else:
                return
        raise LonghaulError(f"{self.label}: {describe_failure(mirrors)}")

    def _account_for(self, mirror: Mirror, error: MirrorError) -> None:
        if isinstance(error, SpliceError) and not mirror.was_refetched:
            log.info("%s: that was a resumed file, so it is fetched again from zero", self.label)
            mirror.was_refetched = True
        elif isinstance(error, SpliceError) and error.sources != {mirror.url}:
            mirror.postpone(TransientError(str(error)), self.retries, monotonic())
        elif isinstance(error, TransientError):
            mirror.postpone(error, self.retries, monotonic())
        else:
            mirror.give_up(str(error))

    def _while_advancing(self, mirror: Mirror) -> None:
        """Reconnect at once, and at no cost in retries, for as long as that gets further."""
        partial = self.partial
        while True:
            size, times_emptied = partial.size, partial.times_emptied
            try:
                return self._attempt(mirror)
            except TransientError as error:
                partial.save()
                # Starting over to be cut at the same place must not count as getting further.
                has_grown = partial.size > size and partial.times_emptied == times_emptied
                if partial.size > self._most_held:
                    self._most_held, mirror.failures = partial.size, 0
                elif not has_grown:
                    raise
                log.debug("%s: %s: %s", self.label, mirror.address, error)

    def _attempt(self, mirror: Mirror) -> None:
        """`Content-Encoding: gzip` may describe the file, or a wrapping that was not asked for.

        The file's name gives the likelier reading; if the pins refute it, the other is tried.
        """
        is_gzip = is_named_gzip(mirror.address)
        decode = is_gzip if mirror.encoding_fault else not is_gzip
        if self.pace.must_stop():
            raise Paused
        resume = self.partial.resume_from(mirror.url)
        with self.sources.open(mirror.url, resume, decode=decode) as body:
            try:
                return transfer(
                    mirror.url, body, self.partial, self.expected, self.label, self.pace
                )
            except WrongBytesError as error:
                may_be_the_splice = isinstance(error, SpliceError) and not mirror.was_refetched
                if may_be_the_splice or not body.is_encoded or self.expected == Expected():
                    raise
                if mirror.encoding_fault:
                    raise WrongBytesError(mirror.encoding_fault) from None
                mirror.encoding_fault = str(error)
        return self._attempt(mirror)
