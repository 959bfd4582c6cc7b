"""Interprets HTTP responses and errors. Nothing here touches the network.

Messages never quote the server or a requests exception, since those can echo URLs and headers.
"""

import re
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import responses

import requests
import urllib3

from longhaul.fetch.mirrors import MirrorError, TransientError
from longhaul.fetch.resuming import Version

Headers = Mapping[str, str]

# Archives answer 202 while they recall a file from tape.
_TRANSIENT_STATUSES = {202, 408, 425, 429, *range(500, 600)} - {501, 505}
_PROXY_HINT = "Check http_proxy, https_proxy and no_proxy."
# 19 digits cover any file size, and int() refuses very long numbers.
_NUMBER = "[0-9]{1,19}"
_CONTENT_RANGE = re.compile(rf"bytes[ =]({_NUMBER})-({_NUMBER})/({_NUMBER}|\*)", re.IGNORECASE)
# Only characters that requests will send back in a header.
_ETAG = re.compile(r"[!-~][ -~\x80-\xff]*")
# Other values are ignored: object stores echo whatever the uploader wrote, such as "UTF-8". A zstd
# body is saved as it is, and left to `decompress`.
_CODINGS = ("gzip", "deflate", "br", "compress")


@dataclass(frozen=True)
class ContentRange:
    """A parsed Content-Range: where a 206 response starts, and the size of the whole file."""

    start: int
    file_size: int | None


def content_length(headers: Headers) -> int | None:
    """Return Content-Length, or None if unusable. A proxy may repeat it, as in "42, 42"."""
    value, *others = set(_tokens(headers, "Content-Length")) or {""}
    is_valid = re.fullmatch(_NUMBER, value) and not others and not has_transfer_coding(headers)
    return int(value) if is_valid else None


def has_transfer_coding(headers: Headers) -> bool:
    return any(token != "identity" for token in _tokens(headers, "Transfer-Encoding"))


def content_codings(headers: Headers) -> list[str]:
    tokens = (token.removeprefix("x-") for token in _tokens(headers, "Content-Encoding"))
    return [token for token in tokens if token in _CODINGS]


def _tokens(headers: Headers, name: str) -> list[str]:
    return re.findall(r"[^, \t]+", headers.get(name, "").lower())


def content_range(headers: Headers) -> ContentRange | None:
    """Parse Content-Range. Return None if it is missing, invalid or contradicts Content-Length."""
    match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
    if not match:
        return None
    start, end = int(match[1]), int(match[2]) + 1
    file_size = None if match[3] == "*" else int(match[3])
    if start >= end or content_length(headers) not in (None, end - start):
        return None
    return ContentRange(start, file_size) if file_size is None or end <= file_size else None


def version_of(headers: Headers, size: int | None) -> Version:
    etag, modified = headers.get("ETag", ""), headers.get("Last-Modified", "")
    modified_s, sent_s = _timestamp(modified), _timestamp(headers.get("Date", ""))
    # Last-Modified is no validator within its own second: the file could change under the same
    # date.
    is_settled = modified_s is not None and sent_s is not None and sent_s >= modified_s + 1
    return Version(size, etag if _ETAG.fullmatch(etag) else None, modified if is_settled else None)


def retry_after_s(headers: Headers) -> float:
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    then_s = _timestamp(value)
    # Use the server's clock if it is given, since ours may differ.
    now_s = _timestamp(headers.get("Date", "")) or time.time()
    return 0.0 if then_s is None else max(0.0, then_s - now_s)


def quota_reset_s(headers: Headers) -> float:
    """Return the seconds until the RateLimit quota resets: 55 for `"api";r=0;t=55`.

    If there are several quotas, those with the fewest requests left are used.
    """
    items = re.sub(r'"[^"]*"', "", headers.get("RateLimit", "")).split(",")
    quotas = [dict(re.findall(rf";\s*([rt])\s*=\s*({_NUMBER})\b", item)) for item in items]
    ranked = ((-int(quota.get("r", 0)), float(quota["t"])) for quota in quotas if "t" in quota)
    return max(ranked, default=(0, 0.0))[1]


def status_text(status: int) -> str:
    return f"HTTP {status} {responses.get(status, '')}".strip()


def status_error(status: int, headers: Headers, login_hint: str) -> MirrorError:
    answer = status_text(status)
    if status in _TRANSIENT_STATUSES:
        # RateLimit can come with any response, but is only relevant to a 429.
        wait_s = retry_after_s(headers) or (quota_reset_s(headers) if status == 429 else 0.0)
        return TransientError(f"{answer}. Try later, or add a mirror.", wait_s)
    hints = {401: login_hint, 403: login_hint, 407: _PROXY_HINT}
    return MirrorError(f"{answer}. {hints.get(status, 'Check the url.')}")


def request_error(error: Exception) -> MirrorError:
    """Translate an exception that requests raised before there was a response to read."""
    if isinstance(error, requests.TooManyRedirects):
        return MirrorError("too many redirects, as to and from a login page. Use a direct link.")
    if isinstance(error, requests.exceptions.InvalidSchema) and "SOCKS" not in str(error):
        return MirrorError(
            "it redirects to something other than an http(s) address. Use a direct link."
        )
    # requests raises a plain OSError only when its CA bundle is missing.
    if type(error) is OSError:
        return MirrorError(f"{error}. Check REQUESTS_CA_BUNDLE.")
    return network_error(error)


def network_error(error: Exception) -> MirrorError:
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return MirrorError(
                f"the TLS certificate is not trusted: {cause.verify_message.rstrip('.')}. "
                "If your site has its own authority, set REQUESTS_CA_BUNDLE to its certificates."
            )
        if refusal := re.match(r"Tunnel connection failed: (4\d\d)", str(cause)):
            return MirrorError(f"the proxy answered HTTP {refusal[1]}. {_PROXY_HINT}")
    if isinstance(error, requests.exceptions.ProxyError):
        return TransientError(f"the proxy failed: {_reason(causes)}. {_PROXY_HINT}")
    if isinstance(error, ValueError):
        return MirrorError(f"the address, redirect or proxy URL is not valid. {_PROXY_HINT}")
    if isinstance(error, requests.RequestException):
        return TransientError(
            f"no answer: {_reason(causes)}. Check the url, and that this machine "
            "reaches it (a cluster's nodes may need https_proxy)."
        )
    return TransientError(f"the transfer was cut short: {_reason(causes)}. Run again to resume.")


def _reason(causes: list[BaseException]) -> str:
    for cause in causes:
        if isinstance(cause, TimeoutError | urllib3.exceptions.ReadTimeoutError):
            return "timed out"
        if isinstance(cause, OSError) and isinstance(cause.strerror, str):
            return cause.strerror
    return "the connection closed early"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _timestamp(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
