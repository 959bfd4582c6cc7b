"""Formats numbers, durations and times for the report."""

import json
import math
from datetime import UTC, datetime
from typing import Any

ABSENT = "–"
PREFIXES = {-4: "p", -3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def measured(value: Any) -> str:
    """Formats a result to four significant figures."""
    if type(value) is int:
        return f"{value:,}"
    if type(value) is float:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:#.4g}".removesuffix(".")
    return stated(value)


def stated(value: Any) -> str:
    """Formats a setting in full."""
    if value is None:
        return ABSENT
    if isinstance(value, list) and len(value) == 1:
        return stated(value[0])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_prefix(value: float, unit: str) -> str:
    rounded = float(f"{value:.3g}")
    power = math.floor(math.log10(abs(rounded)) / 3) if 0 < abs(rounded) < math.inf else 0
    power = min(max(power, min(PREFIXES)), max(PREFIXES))
    return f"{rounded / 1000**power:.3g} {PREFIXES[power]}{unit}"


def amount(value: float | None, unit: str | None) -> str:
    if value is None:
        return ABSENT
    if unit == "bytes":
        return with_prefix(value, "B")
    if value == 1 and unit:
        return f"1 {'pass' if unit == 'passes' else unit.removesuffix('s')}"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def rate(value: float | None, unit: str | None) -> str:
    return ABSENT if value is None else f"{amount(value, unit)}/s"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 59.95:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    if round(seconds) < 3600:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))


def moment(stamp: str | None) -> str:
    if not stamp:
        return ABSENT
    return datetime.fromisoformat(stamp).astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
