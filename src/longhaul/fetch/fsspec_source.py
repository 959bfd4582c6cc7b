"""Reads a URL such as s3://bucket/key through fsspec, a block at a time."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import fsspec

from longhaul.fetch.interruptible import call_interruptibly
from longhaul.fetch.mirrors import MirrorError, TransientError
from longhaul.fetch.resuming import Body, Resume, Version
from longhaul.preemption import Preemption

T = TypeVar("T")

# Each block costs two requests, and a preemption loses the block in progress.
BLOCK_BYTES = 16 << 20
# The keys of `info()` that identify a file's version. `ukey` may include the access time.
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
# fsspec does not percent-decode the user and password for these protocols.
_WITH_LOGINS = ("ftp", "sftp", "ssh", "smb")
_LOGIN_HINT = "Check the address and your credentials for it."


class FsspecSource:
    """The connections of one download. Errors never quote a library, which may echo a secret."""

    def __init__(self, preemption: Preemption | None) -> None:
        self._preemption = preemption
        self._systems: dict[tuple[str, str], Any] = {}

    def open(self, url: str, resume: Resume | None) -> Body:
        version = self._call(url, _version)
        start = resume.start_in(version) if resume else 0
        return Body(start, version, self._blocks(url, start, version))

    def _blocks(self, url: str, start: int, version: Version) -> Iterator[bytes]:
        size = version.size or 0
        for at in range(start, size, BLOCK_BYTES):
            yield self._block(url, at, min(at + BLOCK_BYTES, size), version)

    def _block(self, url: str, start: int, end: int, version: Version) -> bytes:
        block: bytes = self._call(url, lambda fs, path: fs.cat_file(path, start=start, end=end))
        # Check before returning, so that the partial file never mixes two versions.
        if self._call(url, _version) != version:
            raise TransientError("the file changed as it was copied. Wait for its writer.")
        if len(block) != end - start:
            raise TransientError(
                "the server sent a different range from the one requested. Add a mirror."
            )
        return block

    def _call(self, url: str, operation: Callable[[Any, str], T]) -> T:
        parts = urlsplit(url)
        host = parts.scheme, parts.netloc

        def call() -> T:
            try:
                # A file system that fails is not put back, as its connection may be broken.
                system = self._systems.pop(host, None) or _connect(url)
                result = operation(system, system._strip_protocol(url))
            except MirrorError:
                raise
            except Exception as error:
                raise _to_mirror_error(error, parts.scheme) from None
            self._systems[host] = system
            return result

        return call_interruptibly(call, self._preemption)


def _connect(url: str) -> Any:
    parts = urlsplit(url)
    # fsspec's cached instances would share one connection between threads.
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
            # Try a public bucket. The other clouds' file systems fall back to this themselves.
            system, _ = fsspec.url_to_fs(url, anon=True, **options)
    return system


def _version(system: Any, path: str) -> Version:
    system.invalidate_cache()
    info = system.info(path)
    if info["type"] != "file" or info["size"] is None:
        raise MirrorError("this is not a file of known size. Give the address of one file.")
    version_info = sorted(f"{k} {v}" for k, v in info.items() if v and k.lower() in _VERSION_KEYS)
    etag = hashlib.sha256(ascii(version_info).encode()).hexdigest() if version_info else None
    return Version(int(info["size"]), etag)


def _to_mirror_error(error: Exception, scheme: str) -> MirrorError:
    if isinstance(error, ImportError):
        extra = _EXTRAS.get(scheme)
        hint = f"Install longhaul's extra `{extra}`" if extra else str(error).rstrip(".")
        return MirrorError(f"the package that reads {scheme}:// is not installed. {hint}.")
    if isinstance(error, FileNotFoundError):
        return MirrorError(f"there is no such file. {_LOGIN_HINT}")
    cause = type(error.__cause__ or error).__name__
    # Match by name, as each library has its own exception. Retrying a login may lock the account.
    if isinstance(error, PermissionError) or re.search("Auth|Credential|error_perm", cause):
        return MirrorError(f"access is denied. {_LOGIN_HINT}")
    kind = MirrorError if isinstance(error, TypeError | ValueError) else TransientError
    return kind(
        f"reading it failed with {cause}. Check the address, your credentials for it, and that "
        "this machine reaches it."
    )
