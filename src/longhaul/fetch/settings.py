"""The settings of a source file, downloaded or local."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from longhaul.fetch.addresses import address_problem, public_address
from longhaul.schema import Effect, Settings, text_as_list

ALGORITHMS = ("sha256", "sha1", "md5")
# The name of the one member of a file that is no archive.
SINGLE_MEMBER = "content"
# For one list, across all its hosts.
MAX_CONNECTIONS = 64
# The defaults.
RETRIES, TIMEOUT_S, MAX_MEMBERS = 5, 60.0, 1_000_000
# Far above any real value, but below what overflows a socket timeout or a float.
MAX_FILE_BYTES, MAX_TIMEOUT_S = 10**18, 10**6


def _hex_digits(count: int) -> AfterValidator:
    def check(text: str) -> str:
        digits = text.strip().lower()
        if len(digits) != count or not set(digits) <= set("0123456789abcdef"):
            raise ValueError(f"must be {count} hexadecimal digits, not {text!r}")
        return digits

    return AfterValidator(check)


def _check_address(url: str) -> str:
    if problem := address_problem(url.strip()):
        hint = "" if "://" in url else " For a local file, use path"
        printable = repr(public_address(url)[:200])[1:-1]
        raise ValueError(f"({printable}) {problem}{hint}".removesuffix("."))
    return url.strip()


Mirrors = Annotated[
    tuple[Annotated[str, AfterValidator(_check_address)], ...],
    Field(min_length=1),
    BeforeValidator(text_as_list),
]


Sha256 = Annotated[str, _hex_digits(64)]


class Source(Settings):
    """A source is keyed by its content, or else by its first URL. See `plan/sources.py`."""

    url: Annotated[Mirrors | None, Effect.NONE] = None
    path: Annotated[str | None, Effect.NONE] = None
    sha256: Sha256 | None = None
    sha1: Annotated[str, _hex_digits(40)] | None = None
    md5: Annotated[str, _hex_digits(32)] | None = None
    size: Annotated[NonNegativeInt | None, Field(le=MAX_FILE_BYTES), Effect.NONE] = None
    token_env: Annotated[str | None, Effect.NONE] = None
    retries: Annotated[NonNegativeInt, Effect.NONE] = RETRIES
    timeout_s: Annotated[PositiveFloat, Field(le=MAX_TIMEOUT_S), Effect.NONE] = TIMEOUT_S
    max_expanded_gb: Annotated[
        PositiveFloat | None, Field(le=MAX_FILE_BYTES // 10**9), Effect.NONE
    ] = None
    max_members: Annotated[PositiveInt, Effect.NONE] = MAX_MEMBERS

    @property
    def pins(self) -> dict[str, str]:
        """The pinned checksums, strongest first."""
        return {name: getattr(self, name) for name in ALGORITHMS if getattr(self, name)}
