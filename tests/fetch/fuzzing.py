"""Seeded damage to good input. Each fuzz test runs briefly in CI, and at length for acceptance."""

import random
import re
import signal
from contextlib import contextmanager

import pytest
from hypothesis import given, settings

from longhaul.errors import LonghaulError

LONG_RUN, QUICK_SHARE = 30, 3
# Far more than any case takes: it turns a loop without end into a failure.
HANG_CPU_S = 20
NUMBERS = [b"0", b"-1", b"-99", b"1e999", b"0.5", b"4294967296", b"9" * 20, b"9" * 400, b"9" * 5000]
JSON = [b"null", b"true", b"NaN", b"[]", b"{}", b'""', b'"\\ud800"', b"-7", b"[[7]]"]
_WORD = re.compile(rb'"[^"]*"|[\w.-]+')


def rounds(unit):
    """Gives a test its `count` of cases."""
    long = pytest.param(LONG_RUN * unit, marks=pytest.mark.acceptance, id="long")
    return pytest.mark.parametrize("count", [pytest.param(unit // QUICK_SHARE, id="quick"), long])


def for_all(count, *strategies):
    """Runs the decorated function at once, on that many examples."""
    return lambda check: settings(max_examples=count)(given(*strategies)(check))()


def mutants(samples, count, words=()):
    """The samples, and then each time one with a few changes, which may bring in `words`."""
    yield from samples
    chance, words = random.Random(0), [*words, *NUMBERS]
    for _ in range(count):
        data = chance.choice(samples)
        for _ in range(chance.choice([1, 1, 2, 4])):
            data = _changed(data, chance, words)
        yield data


def _changed(data, chance, words):
    # Archives are mostly zeros, where a change shows little.
    places = [chance.randrange(len(data) + 1) for _ in range(8)]
    at = next((place for place in places if any(data[place : place + 2])), places[0])
    size, word = chance.choice([1, 1, 2, 4, 8, 64, 512]), chance.choice(words)
    start, end = found.span() if (found := _WORD.search(data, at)) else (at, at)
    flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1])
    start, end, new = chance.choice(
        [
            (at, at + 1, flipped),
            (at, at + 1, flipped),
            (at, at + size, chance.choice([b"\0", b"\xff", b"\x80", b"7"]) * size),
            (at, at + size, chance.randbytes(size)),
            (at, at + size, b""),
            (at, at, data[chance.randrange(len(data) + 1) :][:size]),
            (at, len(data), b""),
            (at, at, word),
            (at, at + len(word), word),
            (start, end, word),
            (start, end, word),
        ]
    )
    return data[:start] + new + data[end:]


def outcomes(read, cases):
    """Each case that `read` accepts, with its value. Any other must be a LonghaulError."""
    accepted = refused = 0
    for case in cases:
        try:
            with _watched(case):
                value = read(case)
        except LonghaulError:
            refused += 1
        else:
            accepted += 1
            yield case, value
    print(f"{accepted:,} accepted, {refused:,} refused")
    assert accepted, "no case got through, so no value was checked"


@contextmanager
def _watched(case):
    def hung(*_):
        pytest.fail("it does not end")

    before = signal.signal(signal.SIGVTALRM, hung)
    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_CPU_S)
    try:
        yield
    except BaseException as error:
        error.add_note(f"The input: {case!r:.2000}")
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
