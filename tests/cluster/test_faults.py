"""A real fault ends the command at once, and burns no allocations."""

import shutil

import pytest

from tests.cluster.study import RESOURCES, TRAIN


def allocations_used(study):
    jobs = ",".join(study.jobs())
    return len(study.cluster.run("sacct", "-DXn", "-j", jobs, "-o", "jobid").splitlines())


def quotes_the_log(run, study):
    return f"The last lines of {study.project.task('train') / 'log.txt'}:\n    " in run.output


def test_a_nan_loss(study):
    study.speed_up()
    run = study.train({f"{TRAIN}.lr": 1e30}).end()
    assert "train.lr" in run.error
    assert quotes_the_log(run, study)
    assert allocations_used(study) == 1


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.acceptance)])
def test_an_exception(study, nodes):
    (study.folder / "raise").touch()
    run = study.train({f"{RESOURCES}.nodes": nodes}).end()
    assert run.code != 0
    assert "failed with ZeroDivisionError: as the test asked" in run.output
    assert quotes_the_log(run, study)
    assert allocations_used(study) == 1


@pytest.mark.acceptance
def test_an_allocation_that_is_over_before_the_first_step(study):
    run = study.train({f"{RESOURCES}.runtime": 1, "resources.setup": "sleep 51"}).end()
    assert "too short" in run.error
    assert "resources.runtime" in run.error
    assert quotes_the_log(run, study)
    assert allocations_used(study) == 1


@pytest.mark.acceptance
def test_a_step_that_is_longer_than_the_allocation(study):
    study.slow_down(600)
    run = study.train({f"{RESOURCES}.runtime": 1}).end()
    assert "saved nothing (timed out). Raise resources.runtime" in run.error
    assert "The last lines of" in run.output
    assert allocations_used(study) == 1


@pytest.mark.acceptance
@pytest.mark.parametrize("nodes", [1, 2])
def test_attempts_without_progress_are_bounded_and_the_same_command_tries_again(study, nodes):
    (study.folder / "die").touch()
    over = {f"{RESOURCES}.nodes": nodes}
    assert ("killed, killed, killed", "rank lost, rank lost")[nodes - 1] in study.train(
        over
    ).end().error
    assert allocations_used(study) == 3
    (study.folder / "die").unlink()
    study.speed_up()
    assert study.train(over).end().code == 0


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"partition": "nowhere"}, "invalid partition"),
        ({"account": "nobody"}, "beamline"),
        ({"runtime": 500}, "would never start train star (PartitionTimeLimit)"),
        ({"setup": "no-such-module"}, "exit code 127"),
        ({"container": "no-such-runtime exec image"}, "no-such-runtime cannot be run"),
        ({"container": "sh -c 'exec </dev/null' sh", "ranks": 2}, "pass on its standard input"),
        pytest.param(
            {"container": "false x", "nodes": 2}, "not start", marks=pytest.mark.acceptance
        ),
        ({"gpus": 1, "gpu_model": "v100-32"}, "sbatch: error"),
    ],
)
def test_a_request_that_cannot_be_met(study, asked, words):
    assert words in study.train({RESOURCES: asked}).end().error
    assert not study.jobs("PENDING,RUNNING")


def test_no_slurm_at_all(local, tmp_path):
    for name in ("bash", "sh", "which"):
        (tmp_path / name).symlink_to(shutil.which(name))
    run = local.type("--profile", "slurm", "train_star", env={"PATH": str(tmp_path)}).end()
    assert "This machine cannot submit to SLURM" in run.error
