"""What a check has found."""

from collections.abc import Sequence
from typing import NamedTuple

OK, WARNING, FAILED = "ok", "warning", "FAILED"
MAX_TITLES = 3


class Finding(NamedTuple):
    state: str
    subject: str
    detail: str


def listed(titles: Sequence[str]) -> str:
    more = len(titles) - MAX_TITLES
    return ", ".join(titles[:MAX_TITLES]) + (f" and {more:,} more" if more > 0 else "")
