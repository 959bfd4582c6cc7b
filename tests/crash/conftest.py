import os
from random import Random

import pytest

from tests.crash.miniature import served_config
from tests.crash.reruns import Unbroken
from tests.server import Server


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    with Server() as server:
        config = served_config(server, tmp_path_factory.mktemp("sources"))
        yield Unbroken(tmp_path_factory.mktemp("unbroken"), config)


@pytest.fixture
def random(request):
    return Random(f"{request.node.name} {os.environ.get('LONGHAUL_TEST_SEED', 0)}")
