"""Deciding which mirror to ask next, when, and when to give it up.

urllib3's Retry would not do. It sleeps inside a request, where neither a stop nor the next mirror
gets its turn; it sees no cut in a body; and it serves no other kind of address.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from longhaul.fetch.addresses import public_address

FIRST_WAIT_S = 1.0
LONGEST_BACK_OFF_S = 60.0
LONGEST_RETRY_AFTER_S = 300.0


class MirrorError(Exception):
    """This mirror cannot serve the file. The message holds no secret."""


class TransientError(MirrorError):
    """A fault that may be gone at the next attempt."""

    def __init__(self, cause: str, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class WrongBytesError(MirrorError):
    """The mirror answers, but not with the expected file."""


@dataclass
class Mirror:
    """An address, and how it has fared in this download."""

    url: str
    cause: str = ""
    failures: int = 0
    ready_at_s: float = 0.0
    is_given_up: bool = False
    was_refetched: bool = False
    # Why the first reading of a gzip-encoded body was wrong; once set, the other is tried.
    encoding_fault: str = ""

    @property
    def address(self) -> str:
        return public_address(self.url)

    def give_up(self, cause: str) -> None:
        self.cause, self.is_given_up = cause, True

    def postpone(self, error: TransientError, retries: int, now_s: float) -> None:
        """Use up one retry."""
        self.failures += 1
        self.ready_at_s = now_s + wait_s(self.failures, error.retry_after_s)
        if self.failures > retries:
            self.give_up(f"{error} (Tried {self.failures} times.)" if retries else str(error))


def wait_s(failures: int, retry_after_s: float) -> float:
    back_off_s = min(FIRST_WAIT_S * 2.0 ** min(failures - 1, 30), LONGEST_BACK_OFF_S)
    return max(back_off_s, min(retry_after_s, LONGEST_RETRY_AFTER_S))


def next_mirror(mirrors: Sequence[Mirror]) -> Mirror | None:
    """The one that is ready soonest, so every mirror has its turn before any is waited for."""
    remaining = (mirror for mirror in mirrors if not mirror.is_given_up)
    return min(remaining, key=lambda mirror: mirror.ready_at_s, default=None)


def describe_failure(mirrors: Sequence[Mirror]) -> str:
    causes = [f"{mirror.address}: {mirror.cause}" for mirror in mirrors]
    if len(causes) == 1:
        return f"cannot download {causes[0]}"
    return "\n  ".join([f"none of the {len(causes)} mirrors gave the file.", *causes])
