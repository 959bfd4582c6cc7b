"""Checks an SFTP server's key against ~/.ssh/known_hosts. fsspec would accept any key."""

from contextlib import suppress
from pathlib import Path

import paramiko

from longhaul.fetch.mirrors import MirrorError


class KnownHosts(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    def missing_host_key(self, client: object, hostname: str, key: object) -> None:
        known = paramiko.HostKeys()
        with suppress(FileNotFoundError):
            known.load(str(Path.home() / ".ssh" / "known_hosts"))
        if not known.check(hostname, key):
            raise MirrorError(
                "the server's key is not in ~/.ssh/known_hosts. Connect once with ssh to add it."
            )
