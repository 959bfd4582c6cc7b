"""One download attempt: streams a response into the partial file, and verifies the result."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from longhaul.fetch.checksums import Expected, Verifier, size_problem
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.partial import PartialFile
from longhaul.fetch.placeholders import HEAD_BYTES, placeholder_problem
from longhaul.fetch.resuming import Body
from longhaul.preemption import Paused, Preemption
from longhaul.progress import Progress

log = logging.getLogger(__name__)

MAX_PAGE_BYTES = 4 << 20


class BadResumeError(WrongBytesError):
    """A file downloaded in several segments is wrong, so resuming may be the cause."""

    def __init__(self, cause: str, sources: set[str | None]) -> None:
        super().__init__(cause)
        self.sources = sources


def transfer(
    url: str,
    body: Body,
    partial: PartialFile,
    expected: Expected,
    label: str,
    preemption: Preemption,
) -> None:
    """Append `body` to `partial`. Raise MirrorError unless that gives the whole, verified file."""
    _check_announced_size(body, expected)
    chunks = body.chunks if body.start else _reject_placeholder(body.chunks, expected)
    if body.start:
        log.info("%s: resuming at byte %s", label, f"{body.start:,}")
    partial.begin(url, body.version, body.start)
    size = expected.size if body.version.size is None else body.version.size
    with Progress(label, size, "B", done=body.start) as progress:
        for chunk in chunks:
            if size is not None and (reached := partial.size + len(chunk)) > size:
                cause = size_problem(expected, reached, at_least=True)
                raise _discard_with_error(
                    partial, cause or "it sent more than it announced. Add a mirror."
                )
            partial.append(chunk)
            progress.advance(len(chunk))
            if partial.size != size and preemption.should_stop():
                raise Paused
    _verify(partial, expected, size, body.is_delimited)


def _check_announced_size(body: Body, expected: Expected) -> None:
    if wrong_size := size_problem(expected, body.version.size):
        head = b""
        with suppress(MirrorError):
            head = b"" if body.start else _read_at_least(body.chunks, HEAD_BYTES)
        raise WrongBytesError(placeholder_problem(head) or wrong_size)


def _reject_placeholder(chunks: Iterator[bytes], expected: Expected) -> Iterator[bytes]:
    """Pass the chunks on, but reject an HTML page or LFS pointer before it replaces the partial."""
    head = next(chunks, b"")
    if not_data := placeholder_problem(head):
        if not expected.checksums:
            raise WrongBytesError(not_data)
        head += _read_at_least(chunks, MAX_PAGE_BYTES)
        page = Verifier(expected)
        page.add(head)
        if page.size < MAX_PAGE_BYTES and (problem := page.problem()):
            raise WrongBytesError(problem)
    return chain([head], chunks)


def _read_at_least(chunks: Iterator[bytes], at_least: int) -> bytes:
    gathered = bytearray()
    while len(gathered) < at_least and (chunk := next(chunks, b"")):
        gathered += chunk
    return bytes(gathered)


def _verify(partial: PartialFile, expected: Expected, size: int | None, is_delimited: bool) -> None:
    received, problem = partial.size, partial.verifier.problem()
    if size is not None and received < size and not is_delimited:
        raise TransientError(
            f"the transfer was cut short at {received} of {size} bytes. Run again."
        )
    end_is_known = is_delimited or size is not None
    if problem and (end_is_known or placeholder_problem(partial.verifier.head)):
        raise _discard_with_error(partial, problem)
    if problem:
        partial.discard()
        raise TransientError(f"{problem} The server gives no length, so the file may be cut short.")
    if not end_is_known and not expected.checksums:
        partial.discard()
        raise MirrorError(
            f"the server gives no length, so the {received} bytes that came may not be the whole "
            "file. Set size or sha256."
        )


def _discard_with_error(partial: PartialFile, cause: str) -> WrongBytesError:
    """Delete the wrong bytes, which no later run could use, and return the error to raise."""
    cause = placeholder_problem(partial.verifier.head) or cause
    segments = partial.segments
    partial.discard()
    return BadResumeError(cause, set(segments)) if len(segments) > 1 else WrongBytesError(cause)
