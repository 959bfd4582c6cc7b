import os
import re
import subprocess

import pytest

from tests.crash.miniature import TARGETS, essence, project_in
from tests.project import LONGHAUL, SNAKEMAKE

# Without this, root writes anywhere.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def typed(project, *words, **options):
    program, *arguments = [*(AS_A_USER if os.geteuid() == 0 else ()), *words]
    return project.attempt(*arguments, program=program, **options)


@pytest.fixture
def visitor(unbroken, tmp_path):
    """A new project, on a finished store that it may only read."""
    project = project_in(tmp_path, unbroken.config)
    subprocess.run(["cp", "-a", unbroken.project.store, project.store], check=True)
    subprocess.run(["chmod", "-R", "a-w", project.store], check=True)
    yield project
    subprocess.run(["chmod", "-R", "u+w", project.store], check=True)


def test_a_finished_store_that_cannot_be_written_still_serves(unbroken, visitor):
    run = typed(visitor, SNAKEMAKE, *TARGETS)
    assert (run.code, run.stages) == (0, ["report"]), run.output
    assert len(re.findall(r"\bWarning:", run.output)) == 1
    assert {name: essence(visitor.results / name) for name in unbroken.results} == unbroken.results
    assert "Nothing is damaged" in typed(visitor, LONGHAUL, "verify").output


def test_new_work_there_is_one_error_until_it_can_be(visitor):
    stage = {"name": "new", "command": "cat {code}/Snakefile", "code": ["Snakefile"]}
    over = {"experiments.own.run": [stage], "datasets.star.split.gap_px": 8}
    # The first is refused as its code is frozen, and the second in its job.
    for target in ("run_own", "shard_star"):
        error = typed(visitor, SNAKEMAKE, target, over=over).error
        assert error.startswith(str(visitor.store))
        assert "Permission denied. Get permission, or choose another folder" in error
    subprocess.run(["chmod", "-R", "u+w", visitor.store], check=True)
    run = typed(visitor, SNAKEMAKE, target, over=over)
    assert (run.code, run.stages) == (0, ["shard"]), run.output
