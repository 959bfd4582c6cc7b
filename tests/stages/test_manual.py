"""docs/stages.md, through real Snakemake."""

import re
import tarfile

import pytest
import yaml

from tests import scans
from tests.project import REPOSITORY, Project

PAGE = (REPOSITORY / "docs" / "stages.md").read_text()
CONFIGS = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)]


def test_the_first_example_runs_and_its_condition_can_fail(tmp_path):
    project = Project.create(tmp_path, CONFIGS[0])
    project.run("run_squares")
    assert project.metrics("squares/total") == {"sum": 385}
    table, total = CONFIGS[0]["experiments"]["squares"]["run"]
    stricter = [table, total | {"success": [{"metric": "sum", "max": 300}]}]
    run = project.attempt("train_squares", over={"experiments.squares.run": stricter})
    assert "`metric: sum, max: 300` fails: sum is 385" in run.error
    assert run.stages == ["success"]


@pytest.mark.acceptance
def test_the_examples_with_a_model(tmp_path):
    (tmp_path / "scan.npz").write_bytes(scans.npz(scans.members()))
    config = scans.miniature({"path": "scan.npz"})
    with_stage, with_checks = (
        each for each in CONFIGS if "ptychonn" in each.get("experiments", {})
    )
    for example in (with_stage, with_checks):
        for group, entries in example.items():
            config[group]["star"] |= entries["ptychonn"]
    project, limit = Project.create(tmp_path, config), "experiments.star.success.infer"
    run = project.attempt("all", over={limit: [{"metric": "phase_correlation", "min": 1}]})
    assert re.search(r"fails: phase_correlation is -?0\.\d+", run.error)
    run = project.run("all", over={limit: [{"exists": "reconstruction.png"}]})
    assert not {"train", "infer"} & set(run.stages)
    with tarfile.open(project.results / "star/archive/model.tar.gz") as archive:
        assert archive.extractfile("model.pt").read() == project.result("star/model.pt")
