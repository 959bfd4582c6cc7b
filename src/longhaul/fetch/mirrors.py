"""The retry policy: which mirror to try next, when, and when to give up on it.

urllib3's Retry does not fit. It sleeps inside a request, which blocks preemption and the other
mirrors; it does not see a truncated body; and it only covers HTTP.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from longhaul.fetch.addresses import public_address

FIRST_WAIT_S = 1.0
MAX_BACKOFF_S = 60.0
MAX_RETRY_AFTER_S = 300.0


class MirrorError(Exception):
    """This mirror cannot serve the file. The message contains no secret."""


class TransientError(MirrorError):
    """A failure that may not happen on the next attempt."""

    def __init__(self, cause: str, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class WrongBytesError(MirrorError):
    """The mirror answers, but not with the expected file."""


@dataclass
class Mirror:
    """A URL and its retry state in this download."""

    url: str
    cause: str = ""
    failures: int = 0
    ready_at_s: float = 0.0
    is_given_up: bool = False
    was_refetched: bool = False
    # Why the first interpretation of a gzip-encoded body failed. Once set, the other is tried.
    encoding_problem: str = ""

    @property
    def address(self) -> str:
        return public_address(self.url)

    def give_up(self, cause: str) -> None:
        self.cause, self.is_given_up = cause, True

    def postpone(self, error: TransientError, retries: int, now_s: float) -> None:
        """Use up one retry, and schedule the next attempt or give up."""
        self.failures += 1
        self.ready_at_s = now_s + wait_s(self.failures, error.retry_after_s)
        if self.failures > retries:
            self.give_up(f"{error} (Tried {self.failures} times.)" if retries else str(error))


def wait_s(failures: int, retry_after_s: float) -> float:
    backoff_s = min(FIRST_WAIT_S * 2.0 ** min(failures - 1, 30), MAX_BACKOFF_S)
    return max(backoff_s, min(retry_after_s, MAX_RETRY_AFTER_S))


def next_mirror(mirrors: Sequence[Mirror]) -> Mirror | None:
    """Return the mirror that is ready soonest, so that all are tried before any waiting."""
    remaining = (mirror for mirror in mirrors if not mirror.is_given_up)
    return min(remaining, key=lambda mirror: mirror.ready_at_s, default=None)


def describe_failure(mirrors: Sequence[Mirror]) -> str:
    causes = [f"{mirror.address}: {mirror.cause}" for mirror in mirrors]
    if len(causes) == 1:
        return f"cannot download {causes[0]}"
    return "\n  ".join([f"none of the {len(causes)} mirrors gave the file.", *causes])
