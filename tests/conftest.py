import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.project import REAL_DATA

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
