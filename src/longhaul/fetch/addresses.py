"""Addresses: which ones can be fetched, and how to name one without its secrets."""

import hashlib
import re
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
# Signed addresses run to a few thousand.
LONGEST_ADDRESS = 16_384
_DOI = re.compile(r"doi:(10\.[0-9]{4,9}/[^/\s?#@]+)(?:/(.*))?", re.IGNORECASE)
# fsspec's names for this machine's files and memory, and for wrappers around other file systems.
_NOT_REMOTE = {
    "async_wrapper", "asynclocal", "asyncwrapper", "blockcache", "cached", "dask", "data", "dir",
    "file", "filecache", "generic", "git", "libarchive", "local", "memory", "reference",
    "simplecache", "tar", "zip",
}  # fmt: skip

Origin = tuple[str, str, int]


def public_address(url: str) -> str:
    """`url` without user:password@, query and fragment. Takes any text, however malformed."""
    if _DOI.fullmatch(url):
        return url.partition("?")[0]
    parts = _split(url)
    if parts and (parts.hostname or parts.scheme == "file"):
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    # A password may hold an unescaped / ? or #, so all before the last @ may be secret.
    scheme = match[0] if (match := re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url)) else ""
    before_query = re.split(r"[?#]", url.removeprefix(scheme))[0]
    if before_query.count("@") < url.count("@"):
        return f"{scheme}…"
    return scheme + before_query.rpartition("@")[2]


def fingerprint(url: str) -> str:
    """Tells apart addresses that differ only in their query, without revealing it."""
    return hashlib.sha256(f"{public_address(url)}?{urlsplit(url).query}".encode()).hexdigest()


def origin(url: str) -> Origin | None:
    """Scheme, host and port; None unless `url` is a well-formed http or https address."""
    parts = _split(url)
    if not parts or not parts.hostname or parts.scheme not in DEFAULT_PORTS:
        return None
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]


def is_local(url: str) -> bool:
    return url.lower().startswith("file:")


def is_doi(url: str) -> bool:
    return url.lower().startswith("doi:")


def doi_parts(url: str) -> tuple[str, str]:
    """The DOI, and the name of a file in its record or else nothing."""
    found = _DOI.fullmatch(url)
    assert found
    return found[1], found[2] or ""


def host_of(url: str) -> str | None:
    """The server or bucket; None unless `url` is a well-formed http(s) or fsspec address."""
    if source := origin(url):
        return source[1]
    parts = _split(url)
    if not parts or not url.startswith(f"{parts.scheme}://"):
        return None
    # To fsspec, :: chains file systems, of which any could be this machine's.
    if "::" in url.replace(f"[{parts.hostname}]", ""):
        return None
    return parts.hostname if parts.scheme in _fsspec_schemes() else None


@cache
def _fsspec_schemes() -> set[str]:
    import fsspec  # here, to keep other plans quick

    return set(fsspec.available_protocols()) - _NOT_REMOTE - set(DEFAULT_PORTS)


def login_in(url: str) -> tuple[bytes, bytes] | None:
    """The user and password before the @, if there are both."""
    parts = urlsplit(url)
    if parts.password is None:
        return None
    return unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password)


def is_named_gzip(address: str) -> bool:
    """Anywhere in it, since archives put more after the name: …/scan.tar.gz/content."""
    return bool(re.search(r"\.t?gz\b", address, re.IGNORECASE))


def file_path(url: str) -> Path:
    """Where a file:// address points."""
    return Path(unquote(urlsplit(url).path, errors="surrogateescape"))


def file_name(url: str) -> str:
    """The name under which a browser would save it."""
    name = re.split(r"[/\0]", unquote(urlsplit(url).path).rstrip("/"))[-1]
    return name if name.strip(".") else "content"


def address_fault(url: str) -> str | None:
    """Why `url` cannot be fetched, as the rest of a sentence that starts with it."""
    if fault := text_fault(url):
        return fault
    if is_doi(url):
        return None if _DOI.fullmatch(url) else "is no DOI. Write doi:10.5281/zenodo.123/name."
    parts = _split(url)
    if parts is None:
        return "has a malformed host or port. Percent-encode any / \\ ? # or @ in a password."
    if parts.scheme == "file":
        if "%00" in parts.path:
            return "holds %00, which no path can. Remove it."
        is_absolute = parts.netloc in ("", "localhost") and parts.path.startswith("/")
        return None if is_absolute else "is not an absolute path. Write it as file:///folder/name."
    if host_of(url) is None:
        return (
            "is not an address to download. Write https://host/…, s3://bucket/…, doi:10.…/name "
            "or file:///…"
        )
    return None


def text_fault(url: str) -> str | None:
    """Like `address_fault`, for what no kind of address may be."""
    if len(url) > LONGEST_ADDRESS:
        return f"is longer than {LONGEST_ADDRESS:,} characters. Give one address."
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", url):
        return "holds a line break, a tab or another control character. Remove it."
    return None


def _split(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        _ = parts.port  # checked only when it is read
    except ValueError:
        return None
    # urllib3 ends the host at a backslash and urlsplit does not, so they would name two hosts.
    return None if "\\" in parts.netloc else parts
