from contextlib import closing

import pytest

from tests.cluster import slurm
from tests.cluster.study import RESOURCES, STEPS, Study, sharded


@pytest.fixture(scope="session")
def new_cluster():
    if reason := slurm.obstacle():
        (pytest.fail if slurm.is_asked_for() else pytest.skip)(reason)
    return slurm.Cluster


@pytest.fixture(scope="session")
def shared_cluster(new_cluster):
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    slurm.wait_for(shared_cluster.cancel_all, every_s=1)


@pytest.fixture(scope="session")
def ready(tmp_path_factory):
    return sharded(tmp_path_factory.mktemp("ready"))


def run_unbroken(ready, tmp_path_factory, over=None):
    study = Study(ready.copy(tmp_path_factory.mktemp("unbroken") / "project"))
    run = study.train(over).end()
    assert run.code == 0, run.output
    assert len(study.steps()) == STEPS
    return study


@pytest.fixture(scope="session")
def unbroken(ready, tmp_path_factory):
    """Trained with no cluster."""
    return run_unbroken(ready, tmp_path_factory)


@pytest.fixture(scope="session")
def unbroken_on_two_ranks(ready, tmp_path_factory):
    return run_unbroken(ready, tmp_path_factory, {f"{RESOURCES}.ranks": 2})


@pytest.fixture
def local(ready, tmp_path):
    # A shell or sbatch could take any of these characters amiss.
    with closing(Study(ready.copy(tmp_path / "it's 100% $HOME"))) as study:
        study.slow_down()
        yield study


@pytest.fixture
def study(cluster, local):
    local.cluster = cluster
    return local
