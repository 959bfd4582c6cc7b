"""The exception that users see as a message, without a traceback."""

from collections.abc import Sequence

__all__ = ["LonghaulError"]


class LonghaulError(Exception):
    """An error that the user can fix. The message names the file or setting, and says how."""


def format_problems(faults: Sequence[str], limit: int = 10) -> str:
    """Format up to `limit` problems as indented lines, to append to an error message."""
    more = [f"and {len(faults) - limit:,} more"] if len(faults) > limit else []
    return "".join(f"\n  {line}" for line in [*faults[:limit], *more])
