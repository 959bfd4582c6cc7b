"""Asking an HTTP server for a file, or for the rest of it."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self
from urllib.parse import urljoin

import requests
import urllib3

from longhaul.fetch import http_replies as replies
from longhaul.fetch.addresses import Origin, origin
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.mirrors import MirrorError, TransientError, WrongBytesError
from longhaul.fetch.resuming import Body, Resume, Version
from longhaul.fetch.tokens import Token, login_cure
from longhaul.fetch.waiting import result_of, watching
from longhaul.pacing import Pace, Paused

LONGEST_CONNECT_S = 10.0
MOST_REDIRECTS = 20

_URLLIB3_LOGS = [logging.getLogger(f"urllib3.{name}") for name in ("connection", "connectionpool")]


class _Session(requests.Session):
    """Leaves redirects to us.

    Following them itself, requests would carry a token from http to https, let ~/.netrc replace
    it, keep the first address's proxy despite no_proxy, and read each body into memory.
    """

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None


class _HideSecrets(logging.Filter):
    """Takes queries and passwords out of the addresses that urllib3 logs."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = re.sub(r"\?\S+|(?<=//)[^/\s]+@", "", record.getMessage()), ()
        return True


class HttpSource:
    """The connections and cookies of one download. Use it as a context manager."""

    def __init__(self, token: Token | None, timeout_s: float, pace: Pace | None) -> None:
        """With no `pace`, nothing interrupts a wait, and a request costs no further thread."""
        self._token, self._pace = token, pace
        self._timeouts_s = (min(timeout_s, LONGEST_CONNECT_S), timeout_s)
        self._session = _Session()
        self._session.headers["Accept-Encoding"] = "identity"
        self._settings: dict[Origin | None, Mapping[str, Any]] = {}
        self._log_filter = _HideSecrets()

    @contextmanager
    def open(self, url: str, resume: Resume | None, *, decode: bool) -> Iterator[Body]:
        """The rest of the file if the server offers it soundly, or else all of it.

        `decode` says whether to undo a `Content-Encoding: gzip`.
        """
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
            return _whole_body(response, decode)
        if response.status_code == 206:
            return _partial_body(response, resume, decode)
        cure = login_cure(self._token, response.url)
        raise replies.status_error(response.status_code, response.headers, cure)

    def _get(self, url: str, headers: dict[str, str]) -> requests.Response:
        for _ in range(MOST_REDIRECTS + 1):
            send = partial(self._send, url, headers)
            response = result_of(send, self._pace) if self._pace else send()
            if not response.is_redirect:
                return response
            # Only a reply that has been read to its end leaves its connection open.
            length = replies.content_length(response.headers)
            if self._pace is None and length is not None and length <= CHUNK_BYTES:
                response.raw.drain_conn()
            response.close()
            url = _redirected(url, response.headers["Location"])
        raise MirrorError("too many redirects, as to and from a login page. Use a direct link.")

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        try:
            request = self._session.prepare_request(requests.Request("GET", url, headers))
            address = str(request.url)
            if self._token and self._token.is_for(address):
                request.headers["Authorization"] = f"Bearer {self._token.secret}"
            # Looking for proxies takes longer than a small file does.
            if (host := origin(address)) not in self._settings:
                merge = self._session.merge_environment_settings
                self._settings[host] = merge(address, {}, True, None, None)
            return self._session.send(request, timeout=self._timeouts_s, **self._settings[host])
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise replies.network_error(error) from None
        except OSError as error:
            # The one plain OSError of requests: its bundle of certificates is missing.
            raise MirrorError(f"{error}. Check REQUESTS_CA_BUNDLE.") from None

    def __enter__(self) -> Self:
        for logger in _URLLIB3_LOGS:
            logger.addFilter(self._log_filter)
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        for logger in _URLLIB3_LOGS:
            logger.removeFilter(self._log_filter)


def _range_headers(resume: Resume) -> dict[str, str]:
    headers = {"Range": f"bytes={resume.offset}-"}
    if resume.version.validator:
        headers["If-Range"] = resume.version.validator
    return headers


def _redirected(url: str, location: str) -> str:
    # Headers are read as Latin-1, but servers write UTF-8 in this one.
    with suppress(UnicodeError):
        location = location.encode("latin-1").decode()
    with suppress(ValueError):
        if origin(destination := urljoin(url, location)):
            return destination
    raise MirrorError("it redirects to something other than an http(s) address. Use a direct link.")


def _whole_body(response: requests.Response, decode: bool) -> Body:
    length = replies.content_length(response.headers)
    is_encoded = replies.is_gzip_encoded(response.headers)
    decode = decode and is_encoded
    # The length and validators are those of the encoded bytes.
    version = Version() if decode else replies.version_of(response.headers, length)
    marks_its_end = length is not None or replies.is_chunked(response.headers)
    return Body(0, version, _chunks(response, decode), marks_its_end, is_encoded)


def _partial_body(response: requests.Response, resume: Resume | None, decode: bool) -> Body | None:
    """None unless the part joins the held bytes, and is of the same file, whose size is known."""
    offset = resume.offset if resume else 0
    span = replies.span_of(response.headers)
    is_encoded = replies.is_gzip_encoded(response.headers)
    if span is None or span.start > offset or (decode and is_encoded):
        return None
    version = replies.version_of(response.headers, span.file_size)
    if resume and not resume.fits(version):
        return None
    if resume and version.size is None:
        version = replace(version, size=resume.version.size)
    if version.size is None:
        return None
    chunks = _skip(_chunks(response, decode=False), offset - span.start)
    return Body(offset, version, chunks, marks_its_end=False, is_gzip_encoded=is_encoded)


def _chunks(response: requests.Response, decode: bool) -> Iterator[bytes]:
    try:
        # Unlike read, read1 hands over what has come, so a stall or a kill loses none of it.
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=decode):
            yield chunk
    except urllib3.exceptions.DecodeError:
        raise WrongBytesError("it calls the file gzip, which it is not. Add a mirror.") from None
    except urllib3.exceptions.HTTPError as error:
        raise replies.network_error(error) from None


def _skip(chunks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))
