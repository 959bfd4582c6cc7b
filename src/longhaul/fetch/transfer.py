"""One attempt: moving a source's answer into the partial file, and judging the result."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from longhaul.fetch.checksums import Expected, Tally, size_fault
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.partial import Partial
from longhaul.fetch.resuming import Body
from longhaul.fetch.stand_ins import HEAD_BYTES, stand_in_fault
from longhaul.pacing import Pace, Paused
from longhaul.progress import Progress

log = logging.getLogger(__name__)

LONGEST_PAGE_BYTES = 4 << 20


class SpliceError(WrongBytesError):
    """A file that came in several stretches is wrong, which may be the fault of the joining."""

    def __init__(self, cause: str, sources: set[str | None]) -> None:
        super().__init__(cause)
        self.sources = sources


def transfer(
    url: str, body: Body, partial: Partial, expected: Expected, label: str, pace: Pace
) -> None:
    """Return only if `partial` now holds the whole, verified file; raise MirrorError if not."""
    _refuse_announced_size(body, expected)
    chunks = body.chunks if body.start else _screened(body.chunks, expected)
    if body.start:
        log.info("%s: resuming at byte %s", label, f"{body.start:,}")
    partial.begin(url, body.version, body.start)
    size = expected.size if body.version.size is None else body.version.size
    with Progress(label, size, "B", done=body.start) as progress:
        for chunk in chunks:
            if size is not None and (reached := partial.size + len(chunk)) > size:
                cause = size_fault(expected, reached, at_least=True)
                raise _rejection(partial, cause or "it sent more than it announced. Add a mirror.")
            partial.append(chunk)
            progress.advance(len(chunk))
            if partial.size != size and pace.must_stop():
                raise Paused
    _judge(partial, expected, size, body.marks_its_end)


def _refuse_announced_size(body: Body, expected: Expected) -> None:
    if wrong_size := size_fault(expected, body.version.size):
        head = b""
        with suppress(MirrorError):
            head = b"" if body.start else _gather(body.chunks, HEAD_BYTES)
        raise WrongBytesError(stand_in_fault(head) or wrong_size)


def _screened(chunks: Iterator[bytes], expected: Expected) -> Iterator[bytes]:
    """The same chunks, unless they are a stand-in: a login page must not cost the partial."""
    head = next(chunks, b"")
    if stand_in := stand_in_fault(head):
        if not expected.checksums:
            raise WrongBytesError(stand_in)
        head += _gather(chunks, LONGEST_PAGE_BYTES)
        page = Tally(expected)
        page.add(head)
        if page.size < LONGEST_PAGE_BYTES and (fault := page.fault()):
            raise WrongBytesError(fault)
    return chain([head], chunks)


def _gather(chunks: Iterator[bytes], at_least: int) -> bytes:
    gathered = bytearray()
    while len(gathered) < at_least and (chunk := next(chunks, b"")):
        gathered += chunk
    return bytes(gathered)


def _judge(partial: Partial, expected: Expected, size: int | None, end_is_marked: bool) -> None:
    held, fault = partial.size, partial.tally.fault()
    if size is not None and held < size and not end_is_marked:
        raise TransientError(f"the transfer was cut short at {held} of {size} bytes. Run again.")
    end_is_known = end_is_marked or size is not None
    if fault and (end_is_known or stand_in_fault(partial.tally.head)):
        raise _rejection(partial, fault)
    if fault:
        partial.discard()
        raise TransientError(f"{fault} The server gives no length, so the file may be cut short.")
    if not end_is_known and not expected.checksums:
        partial.discard()
        raise MirrorError(
            f"the server gives no length, so the {held} bytes that came may not be the whole "
            "file. Set size or sha256."
        )


def _rejection(partial: Partial, cause: str) -> WrongBytesError:
    """Delete the wrong bytes, which no later run could use, and say what was wrong."""
    cause = stand_in_fault(partial.tally.head) or cause
    stretches = partial.stretches
    partial.discard()
    return SpliceError(cause, set(stretches)) if len(stretches) > 1 else WrongBytesError(cause)
