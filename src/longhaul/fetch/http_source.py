"""Asking an HTTP server for a file, or for the rest of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import requests
import urllib3

from longhaul.fetch import http_replies as replies
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.compression import Stream, UnpackError, decoded
from longhaul.fetch.http_session import Session
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.resuming import Body, Resume, Version
from longhaul.fetch.tokens import Token, login_cure
from longhaul.fetch.waiting import result_of, watching
from longhaul.pacing import Pace, Paused


class HttpSource:
    def __init__(
        self, token: Token | None, timeouts_s: tuple[float, float], pace: Pace | None
    ) -> None:
        self._token, self._timeouts_s, self._pace = token, timeouts_s, pace
        self._session = Session(token)

    @contextmanager
    def open(self, url: str, resume: Resume | None, *, decode: bool) -> Iterator[Body]:
        if resume:
            with self._get(url, _range_headers(resume)) as response:
                if response.status_code != 416 and (body := self._body(response, resume, decode)):
                    with self._stoppable(body, response) as body:
                        yield body
                    return
        with self._get(url, {}) as response:
            body = self._body(response, None, decode)
            if body is None:
                raise TransientError("the server sent a part, not the whole file. Add a mirror.")
            with self._stoppable(body, response) as body:
                yield body

    @contextmanager
    def _stoppable(self, body: Body, response: requests.Response) -> Iterator[Body]:
        """The same body, but a stop does not wait for a server that has gone silent."""
        if self._pace is None:
            yield body
            return
        is_cut = threading.Event()

        def cut() -> None:
            is_cut.set()
            # The reply may just have ended.
            with suppress(OSError, RuntimeError, ValueError):
                response.raw.shutdown()

        def chunks() -> Iterator[bytes]:
            # Whatever a read gives after the cut, be it bytes, an end or an error, means nothing.
            try:
                for chunk in body.chunks:
                    if is_cut.is_set():
                        break
                    yield chunk
            except Exception:
                if not is_cut.is_set():
                    raise
            if is_cut.is_set():
                raise Paused

        with watching(self._pace, cut):
            yield replace(body, chunks=chunks())

    def _body(
        self, response: requests.Response, resume: Resume | None, decode: bool
    ) -> Body | None:
        if response.status_code in (200, 203):
            is_part = resume and _is_part_called_whole(response, resume)
            return None if is_part else _whole_body(response, decode)
        if response.status_code == 206:
            return _partial_body(response, resume, decode)
        cure = login_cure(self._token, response.url)
        raise replies.status_error(response.status_code, response.headers, cure)

    def _get(self, url: str, headers: dict[str, str]) -> requests.Response:
        try:
            return result_of(
                partial(self._session.fetch, url, headers, self._timeouts_s), self._pace
            )
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise replies.request_error(error) from None

    def close(self) -> None:
        self._session.close()


def _range_headers(resume: Resume) -> dict[str, str]:
    """Only a strong, quoted ETag goes into If-Range. `Resume.fits` compares any validator.

    RFC 9110 forbids a date there beside a weak ETag (13.1.5), and lets the answer to If-Range
    leave out its Last-Modified (15.3.7), so that it could not be compared.
    """
    headers = {"Range": f"bytes={resume.offset}-"}
    if (etag := resume.version.etag) and etag.startswith('"'):
        headers["If-Range"] = etag
    return headers


def _is_part_called_whole(response: requests.Response, resume: Resume) -> bool:
    """A 200 means that the range was ignored, but a faulty server sends the part under it."""
    if "Content-Range" in response.headers:
        return True
    length = replies.content_length(response.headers)
    return length is not None and resume.offset + length == resume.version.size


def _whole_body(response: requests.Response, decode: bool) -> Body:
    length = replies.content_length(response.headers)
    codings, chunks = replies.content_codings(response.headers), _chunks(response)
    marks_its_end = _is_chunked(response) or length is not None
    if decode and codings:
        # The length and validators are those of the encoded bytes.
        return Body(0, Version(), _decoded(chunks, codings, marks_its_end), marks_its_end, True)
    version = replies.version_of(response.headers, length)
    return Body(0, version, chunks, marks_its_end, bool(codings))


def _partial_body(response: requests.Response, resume: Resume | None, decode: bool) -> Body | None:
    """None unless the part joins the held bytes, and is of the same file, whose size is known."""
    offset = resume.offset if resume else 0
    span = replies.span_of(response.headers)
    is_encoded = bool(replies.content_codings(response.headers))
    if span is None or span.start > offset or (decode and is_encoded):
        return None
    version = replies.version_of(response.headers, span.file_size)
    if resume and not resume.fits(version):
        return None
    if resume and version.size is None:
        version = replace(version, size=resume.version.size)
    if version.size is None:
        return None
    chunks = _skip(_chunks(response), offset - span.start)
    return Body(offset, version, chunks, marks_its_end=False, is_encoded=is_encoded)


def _is_chunked(response: requests.Response) -> bool:
    """Only http.client knows: it takes fewer spellings than urllib3, whose read1 leaves it that."""
    reply = response.raw._original_response
    return bool(reply and reply.chunked)


def _chunks(response: requests.Response) -> Iterator[bytes]:
    if replies.has_transfer_coding(response.headers) and not _is_chunked(response):
        raise MirrorError("its Transfer-Encoding is not plain chunked. Add a mirror.")
    try:
        # Unlike read, read1 hands over what has come, so a stall or a kill loses none of it.
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=False):
            yield chunk
    except urllib3.exceptions.HTTPError as error:
        raise replies.network_error(error) from None


def _decoded(chunks: Iterator[bytes], codings: list[str], marks_its_end: bool) -> Iterator[bytes]:
    """Not by urllib3, which takes a cut gzip stream, or a damaged later one, for the end."""
    if codings != ["gzip"]:
        raise WrongBytesError(
            "it sends the file in a Content-Encoding other than one gzip. Add a mirror, or pin "
            "the sha256 to keep the file as it is sent."
        )
    try:
        yield from filter(None, decoded(Stream(chunks, "the reply"), "gzip"))
    except UnpackError:
        cause = "it calls the file gzip, but that is cut short or corrupt. Add a mirror."
        raise (WrongBytesError if marks_its_end else TransientError)(cause) from None


def _skip(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))
