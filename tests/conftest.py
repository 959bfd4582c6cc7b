import gc
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.project import REAL_DATA
from tests.slow import is_slow

TESTS = Path(__file__).parent
# Their session fixtures take long to build. Workers steal tests from the end of each other's
# lists, so the first worker runs all of these, and builds those fixtures once.
RUN_FIRST = ("workflow", "crash")
SNAKEMAKE_WORD = re.compile(r"(.*/)?snakemake")

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules happen to be imported, so that a
# test's examples would depend on the tests before it. No setting turns that off.
assert providers._get_local_constants
providers._get_local_constants = lambda: providers._local_constants
# A forked child must not collect an earlier test's garbage: XGBoost's destructors wait for threads
# that the child does not have.
os.register_at_fork(after_in_child=gc.freeze)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which the repository does not hold."""
    if not REAL_DATA.is_dir():
        reason = f"no real data in {REAL_DATA}: set LONGHAUL_TEST_DATA (see docs/development.md)"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return REAL_DATA


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time of day, and all workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make check`; see tests/slow.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never die, which the garbage collector can skip."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m chooses among them
def pytest_collection_modifyitems(items):
    paths = {item: item.path.relative_to(TESTS) for item in items}
    for item, path in paths.items():
        if is_slow(path.as_posix(), item.fixturenames) or item.get_closest_marker("acceptance"):
            item.add_marker("slow")
    items.sort(key=lambda item: paths[item].parts[0] not in RUN_FIRST)


_in_unit_test = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _in_unit_test
    _in_unit_test = not item.get_closest_marker("slow")
    return (yield)


def _refuse_snakemake_in_unit_tests(event, arguments):
    words = arguments[1] if event == "subprocess.Popen" and _in_unit_test else ()
    if any(SNAKEMAKE_WORD.fullmatch(os.fsdecode(word)) for word in words):
        pytest.fail("A unit test may not start Snakemake. Mark it @pytest.mark.slow.")


sys.addaudithook(_refuse_snakemake_in_unit_tests)
