"""Reading an address such as s3://bucket/key through fsspec, a block at a time."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import fsspec

from longhaul.fetch.mirrors import MirrorError, TransientError
from longhaul.fetch.resuming import Body, Resume, Version
from longhaul.fetch.waiting import result_of
from longhaul.pacing import Pace

T = TypeVar("T")

# A block costs two requests, and a stop loses the one under way.
BLOCK_BYTES = 16 << 20
# What the file systems call a file's version. Their `ukey` may also hold the time of last reading.
_VERSION_KEYS = {
    "etag", "generation", "sha", "blob_id",
    "mtime", "modify", "lastmodified", "last_modified", "modificationtime",
}  # fmt: skip
_EXTRAS = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["az", "abfs"], "azure"),
    **dict.fromkeys(["sftp", "ssh"], "sftp"),
}
# Their file systems would take a login with its percent signs.
_WITH_LOGINS = ("ftp", "sftp", "ssh", "smb")
_LOGIN_CURE = "Check the address and your credentials for it."


class FsspecSource:
    """The connections of one download. No message quotes a library, which may repeat a secret."""

    def __init__(self, pace: Pace | None) -> None:
        self._pace = pace
        self._systems: dict[tuple[str, str], Any] = {}

    def open(self, url: str, resume: Resume | None) -> Body:
        version = self._ask(url, _version)
        start = resume.start_in(version) if resume else 0
        return Body(start, version, self._blocks(url, start, version))

    def _blocks(self, url: str, start: int, version: Version) -> Iterator[bytes]:
        size = version.size or 0
        for at in range(start, size, BLOCK_BYTES):
            yield self._block(url, at, min(at + BLOCK_BYTES, size), version)

    def _block(self, url: str, start: int, end: int, version: Version) -> bytes:
        block: bytes = self._ask(url, lambda fs, path: fs.cat_file(path, start=start, end=end))
        # Before the block is handed on, so that no mix of two versions is ever held.
        if self._ask(url, _version) != version:
            raise TransientError("the file changed as it was copied. Wait for its writer.")
        if len(block) != end - start:
            raise TransientError("the server sent another range than was asked for. Add a mirror.")
        return block

    def _ask(self, url: str, question: Callable[[Any, str], T]) -> T:
        parts = urlsplit(url)
        host = parts.scheme, parts.netloc

        def ask() -> T:
            try:
                # One that fails is not kept, as its connection may be broken.
                system = self._systems.pop(host, None) or _connect(url)
                answer = question(system, system._strip_protocol(url))
            except MirrorError:
                raise
            except Exception as error:
                raise _explained(error, parts.scheme) from None
            self._systems[host] = system
            return answer

        return result_of(ask, self._pace)


def _connect(url: str) -> Any:
    parts = urlsplit(url)
    # Shared instances would give one connection to several threads.
    options: dict[str, Any] = {"skip_instance_cache": True}
    if parts.scheme in _WITH_LOGINS and parts.password is not None:
        options |= {"username": unquote(parts.username or ""), "password": unquote(parts.password)}
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if _EXTRAS.get(parts.scheme) == "sftp":
        from longhaul.fetch.known_hosts import KnownHosts

        options["host_key_policy"] = KnownHosts()
    system, path = fsspec.url_to_fs(url, **options)
    if _EXTRAS.get(parts.scheme) == "s3":
        from botocore.exceptions import NoCredentialsError

        try:
            system.info(path)
        except NoCredentialsError:
            # For a public bucket. The other clouds' file systems do this of their own accord.
            system, _ = fsspec.url_to_fs(url, anon=True, **options)
    return system


def _version(system: Any, path: str) -> Version:
    system.invalidate_cache()
    info = system.info(path)
    if info["type"] != "file" or info["size"] is None:
        raise MirrorError("this is not a file of known size. Give the address of one file.")
    marks = sorted(f"{k} {v}" for k, v in info.items() if v and k.lower() in _VERSION_KEYS)
    etag = hashlib.sha256(ascii(marks).encode()).hexdigest() if marks else None
    return Version(int(info["size"]), etag)


def _explained(error: Exception, scheme: str) -> MirrorError:
    if isinstance(error, ImportError):
        extra = _EXTRAS.get(scheme)
        cure = f"Install longhaul's extra `{extra}`" if extra else str(error).rstrip(".")
        return MirrorError(f"the package that reads {scheme}:// is not installed. {cure}.")
    if isinstance(error, FileNotFoundError):
        return MirrorError(f"there is no such file. {_LOGIN_CURE}")
    cause = type(error.__cause__ or error).__name__
    # Known by name, since each library has its own. Trying a login again may lock the account.
    if isinstance(error, PermissionError) or re.search("Auth|Credential|error_perm", cause):
        return MirrorError(f"access is denied. {_LOGIN_CURE}")
    kind = MirrorError if isinstance(error, TypeError | ValueError) else TransientError
    return kind(
        f"reading it failed with {cause}. Check the address, your credentials for it, and that "
        "this machine reaches it."
    )
