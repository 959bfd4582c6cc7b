"""Validates URLs, and strips their secrets for logs and messages."""

import hashlib
import re
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
# Signed URLs can be a few thousand characters long.
MAX_ADDRESS_CHARS = 16_384
_DOI = re.compile(r"doi:(10\.[0-9]{4,9}/[^/\s?#@]+)(?:/(.*))?", re.IGNORECASE)
# fsspec protocols that reach local files or memory, or that wrap other file systems.
_NOT_REMOTE = {
    "async_wrapper", "asynclocal", "asyncwrapper", "blockcache", "cached", "dask", "data", "dir",
    "file", "filecache", "generic", "git", "libarchive", "local", "memory", "reference",
    "simplecache", "tar", "zip",
}  # fmt: skip

Origin = tuple[str, str, int]


def public_address(url: str) -> str:
    """Return `url` without user:password@, query and fragment. Accepts any malformed text."""
    if _DOI.fullmatch(url):
        return url.partition("?")[0]
    parts = _split(url)
    if parts and (parts.hostname or parts.scheme == "file"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    # A password may contain an unescaped / ? or #, so everything before the last @ may be secret.
    scheme = match[0] if (match := re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url)) else ""
    before_query = re.split(r"[?#]", url.removeprefix(scheme))[0]
    if before_query.count("@") < url.count("@"):
        return f"{scheme}…"
    return scheme + before_query.rpartition("@")[2]


def fingerprint(url: str) -> str:
    """Hash `url` with its query, to tell URLs apart without revealing the query."""
    return hashlib.sha256(f"{public_address(url)}?{urlsplit(url).query}".encode()).hexdigest()


def origin(url: str) -> Origin | None:
    """Return (scheme, host, port), or None unless `url` is a well-formed http(s) URL."""
    parts = _split(url)
    if not parts or not parts.hostname or parts.scheme not in DEFAULT_PORTS:
        return None
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]


def is_local(url: str) -> bool:
    return url.lower().startswith("file:")


def is_doi(url: str) -> bool:
    return url.lower().startswith("doi:")


def doi_parts(url: str) -> tuple[str, str]:
    """Split doi:DOI/NAME into the DOI and the file name, which may be empty."""
    found = _DOI.fullmatch(url)
    assert found
    return found[1], found[2] or ""


def host_of(url: str) -> str | None:
    """Return the server or bucket, or None unless `url` is a valid http(s) or fsspec URL."""
    if source := origin(url):
        return source[1]
    parts = _split(url)
    if not parts or not url.startswith(f"{parts.scheme}://"):
        return None
    # fsspec chains file systems with ::, and any of them could be local.
    if "::" in url.replace(f"[{parts.hostname}]", ""):
        return None
    return parts.hostname if parts.scheme in _fsspec_schemes() else None


@cache
def _fsspec_schemes() -> set[str]:
    import fsspec  # imported late, to keep planning fast

    return set(fsspec.available_protocols()) - _NOT_REMOTE - set(DEFAULT_PORTS)


def url_credentials(url: str) -> tuple[bytes, bytes] | None:
    """Return the URL's user and password, or None if it has no password."""
    parts = urlsplit(url)
    if parts.password is None:
        return None
    return unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password)


def is_named_gzip(address: str) -> bool:
    """Return whether .gz or .tgz appears anywhere in the URL, as in …/scan.tar.gz/content."""
    return bool(re.search(r"\.t?gz\b", address, re.IGNORECASE))


def file_path(url: str) -> Path:
    """Return the path of a file:// URL."""
    return Path(unquote(urlsplit(url).path, errors="surrogateescape"))


def file_name(url: str) -> str:
    """Return the name under which a browser would save the file."""
    name = re.split(r"[/\0]", unquote(urlsplit(url).path).rstrip("/"))[-1]
    return name if name.strip(".") else "content"


def address_problem(url: str) -> str | None:
    """Return why `url` cannot be fetched, or None. The text continues a sentence that names it."""
    if problem := text_problem(url):
        return problem
    if is_doi(url):
        return None if _DOI.fullmatch(url) else "is not a DOI. Write doi:10.5281/zenodo.123/name."
    parts = _split(url)
    if parts is None:
        return "has a malformed host or port. Percent-encode any / \\ ? # or @ in a password."
    if parts.scheme == "file":
        if "%00" in parts.path:
            return "contains %00, which is not allowed in a path. Remove it."
        is_absolute = parts.netloc in ("", "localhost") and parts.path.startswith("/")
        return None if is_absolute else "is not an absolute path. Write it as file:///folder/name."
    if host_of(url) is None:
        return (
            "is not an address to download. Write https://host/…, s3://bucket/…, doi:10.…/name "
            "or file:///…"
        )
    return None


def text_problem(url: str) -> str | None:
    """Like `address_problem`, but checks only length and control characters, for any scheme."""
    if len(url) > MAX_ADDRESS_CHARS:
        return f"is longer than {MAX_ADDRESS_CHARS:,} characters. Give one address."
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", url):
        return "holds a line break, a tab or another control character. Remove it."
    return None


def _split(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        _ = parts.port  # urlsplit validates the port only when it is read
    except ValueError:
        return None
    # urllib3 ends the host at a backslash and urlsplit does not, so they would disagree on the
    # host.
    return None if "\\" in parts.netloc else parts
