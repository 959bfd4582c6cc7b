"""Masks secrets that a command prints to its log."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from longhaul.report.privacy import secrets_in
from longhaul.stages.commands.quoting import Value
from longhaul.store.redaction import MIN_SECRET_CHARACTERS, TOKEN, looks_secret

CHUNK_BYTES = 2**22


def secret_values(
    commands: Iterable[str], given: Iterable[Mapping[str, Value]], declared: Collection[str]
) -> set[str]:
    """Collects secrets from the environment, the commands, and the `given` params and variables."""
    texts, found = list(commands), set[str]()
    for values in (os.environ, *given):
        for name, value in values.items():
            items = [value] if isinstance(value, str) else value
            texts += items if values is not os.environ else ()
            if name in declared or looks_secret(name):
                found.update(item for item in items if not os.path.exists(item))
    found.update(each for text in texts for each in (*secrets_in(text), *TOKEN.findall(text)))
    lines = {line.strip() for secret in found for line in secret.splitlines()}
    return {line for line in lines if len(line) >= MIN_SECRET_CHARACTERS}


class LogMask:
    """Overwrites secrets in place, so that the command can write directly to its log file."""

    def __init__(self, log: Path, secrets: Collection[str]) -> None:
        self._log, self._masked_to = log, 0
        self._secrets = sorted(map(os.fsencode, secrets), key=len, reverse=True)

    def __enter__(self) -> None:
        self.apply()  # An earlier attempt may have been killed.

    def __exit__(self, *_: object) -> None:
        self.apply()

    def apply(self) -> None:
        if not (self._secrets and self._log.exists()):
            return
        # A secret may span two chunks, or be only partly written so far.
        overlap = len(self._secrets[0])
        with self._log.open("r+b", buffering=0) as stream:
            while self._masked_to < os.fstat(stream.fileno()).st_size:
                start = stream.seek(max(0, self._masked_to - overlap))
                masked = chunk = stream.read(overlap + CHUNK_BYTES)
                for secret in self._secrets:
                    masked = masked.replace(secret, b"*" * len(secret))
                if masked != chunk:
                    os.pwrite(stream.fileno(), masked, start)
                self._masked_to = start + len(chunk)
