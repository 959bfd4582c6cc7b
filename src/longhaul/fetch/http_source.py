"""Requests a file over HTTP, or the rest of it with a Range request."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import requests
import urllib3

from longhaul.fetch import http_responses
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.compression import Stream, UnpackError, decoded
from longhaul.fetch.http_session import Session
from longhaul.fetch.interruptible import call_interruptibly, on_preemption
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.resuming import Body, Resume, Version
from longhaul.fetch.tokens import Token, login_hint
from longhaul.preemption import Paused, Preemption


class HttpSource:
    def __init__(
        self, token: Token | None, timeouts_s: tuple[float, float], preemption: Preemption | None
    ) -> None:
        self._token, self._timeouts_s, self._preemption = token, timeouts_s, preemption
        self._session = Session(token)

    @contextmanager
    def open(self, url: str, resume: Resume | None, *, decode: bool) -> Iterator[Body]:
        if resume:
            with self._get(url, _range_headers(resume)) as response:
                if response.status_code != 416 and (body := self._body(response, resume, decode)):
                    with self._interruptible(body, response) as body:
                        yield body
                    return
        with self._get(url, {}) as response:
            body = self._body(response, None, decode)
            if body is None:
                raise TransientError("the server sent a part, not the whole file. Add a mirror.")
            with self._interruptible(body, response) as body:
                yield body

    @contextmanager
    def _interruptible(self, body: Body, response: requests.Response) -> Iterator[Body]:
        """Wrap `body` so that a preemption closes the socket, and need not wait for the server."""
        if self._preemption is None:
            yield body
            return
        aborted = threading.Event()

        def abort() -> None:
            aborted.set()
            # The response may have just ended.
            with suppress(OSError, RuntimeError, ValueError):
                response.raw.shutdown()

        def chunks() -> Iterator[bytes]:
            # After an abort, ignore whatever the read gives: bytes, end of file or an error.
            try:
                for chunk in body.chunks:
                    if aborted.is_set():
                        break
                    yield chunk
            except Exception:
                if not aborted.is_set():
                    raise
            if aborted.is_set():
                raise Paused

        with on_preemption(self._preemption, abort):
            yield replace(body, chunks=chunks())

    def _body(
        self, response: requests.Response, resume: Resume | None, decode: bool
    ) -> Body | None:
        if response.status_code in (200, 203):
            is_part = resume and _is_mislabelled_range(response, resume)
            return None if is_part else _whole_body(response, decode)
        if response.status_code == 206:
            return _partial_body(response, resume, decode)
        hint = login_hint(self._token, response.url)
        raise http_responses.status_error(response.status_code, response.headers, hint)

    def _get(self, url: str, headers: dict[str, str]) -> requests.Response:
        try:
            return call_interruptibly(
                partial(self._session.fetch, url, headers, self._timeouts_s), self._preemption
            )
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise http_responses.request_error(error) from None

    def close(self) -> None:
        self._session.close()


def _range_headers(resume: Resume) -> dict[str, str]:
    """Build Range and If-Range. Only a strong, quoted ETag goes into If-Range.

    RFC 9110 forbids a date there if there is a weak ETag (13.1.5), and lets the response to
    If-Range omit Last-Modified (15.3.7), which could then not be compared. `Resume.fits` compares
    the other validators.
    """
    headers = {"Range": f"bytes={resume.offset}-"}
    if (etag := resume.version.etag) and etag.startswith('"'):
        headers["If-Range"] = etag
    return headers


def _is_mislabelled_range(response: requests.Response, resume: Resume) -> bool:
    """Detect a faulty server that sends only the range under a 200, which should mean all of it."""
    if "Content-Range" in response.headers:
        return True
    length = http_responses.content_length(response.headers)
    return length is not None and resume.offset + length == resume.version.size


def _whole_body(response: requests.Response, decode: bool) -> Body:
    length = http_responses.content_length(response.headers)
    codings, chunks = http_responses.content_codings(response.headers), _chunks(response)
    is_delimited = _is_chunked(response) or length is not None
    if decode and codings:
        # The length and validators are those of the encoded bytes.
        return Body(0, Version(), _decoded(chunks, codings, is_delimited), is_delimited, True)
    version = http_responses.version_of(response.headers, length)
    return Body(0, version, chunks, is_delimited, bool(codings))


def _partial_body(response: requests.Response, resume: Resume | None, decode: bool) -> Body | None:
    """Return a 206's body, or None unless it continues the same file, whose size is known."""
    offset = resume.offset if resume else 0
    span = http_responses.content_range(response.headers)
    is_encoded = bool(http_responses.content_codings(response.headers))
    if span is None or span.start > offset or (decode and is_encoded):
        return None
    version = http_responses.version_of(response.headers, span.file_size)
    if resume and not resume.fits(version):
        return None
    if resume and version.size is None:
        version = replace(version, size=resume.version.size)
    if version.size is None:
        return None
    chunks = _skip(_chunks(response), offset - span.start)
    return Body(offset, version, chunks, is_delimited=False, is_encoded=is_encoded)


def _is_chunked(response: requests.Response) -> bool:
    """Ask http.client, which decodes for read1 and accepts fewer spellings than urllib3."""
    reply = response.raw._original_response
    return bool(reply and reply.chunked)


def _chunks(response: requests.Response) -> Iterator[bytes]:
    if http_responses.has_transfer_coding(response.headers) and not _is_chunked(response):
        raise MirrorError("its Transfer-Encoding is not plain chunked. Add a mirror.")
    try:
        # Unlike read, read1 returns what has arrived so far, so a stall or a kill loses none of it.
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
            yield chunk
    except urllib3.exceptions.HTTPError as error:
        raise http_responses.network_error(error) from None


def _decoded(chunks: Iterator[bytes], codings: list[str], is_delimited: bool) -> Iterator[bytes]:
    """Undo gzip here: urllib3 takes a truncated stream, or a corrupt later member, for the end."""
    if codings != ["gzip"]:
        raise WrongBytesError(
            "it sends the file in a Content-Encoding other than one gzip. Add a mirror, or pin "
            "the sha256 to keep the file as it is sent."
        )
    try:
        yield from filter(None, decoded(Stream(chunks, "the reply"), "gzip"))
    except UnpackError:
        cause = "it calls the file gzip, but that is cut short or corrupt. Add a mirror."
        raise (WrongBytesError if is_delimited else TransientError)(cause) from None


def _skip(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))
