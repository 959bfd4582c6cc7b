"""The remote path, with Snakemake's cluster-generic executor submitting to local processes."""

import json

from tests.project import Project

# It notes what was asked for, and edits the config as a user might while the job is queued.
SUBMIT = """#!/bin/bash
echo "$1 $2 $3" >> submitted
echo 'experiments: [broken' > config/config.yaml
env -i PATH="$PATH" HOME="$HOME" bash "$4" >> remote.log 2>&1 &
echo $!
"""


def test_a_job_gets_its_resources_and_runs_as_it_was_planned(tmp_path):
    resources = {"mem_mb": 123, "setup": "export N=1"}
    first = {"name": "a", "command": "echo $N > n", "resources": resources}
    second = {"name": "b", "command": "cp {stages.a}/n m", "success": [{"sh": "test -s m"}]}
    project = Project.create(tmp_path, {"experiments": {"e": {"run": [first, second]}}})
    (tmp_path / "submit").write_text(SUBMIT)
    run = project.run(
        "results/e/b/m",
        *("--executor", "cluster-generic", "--jobs", "2", "--seconds-between-status-checks", "1"),
        "--cluster-generic-submit-cmd=bash submit {rule} {resources.mem_mb} {resources.runtime}",
        *("--default-resources", "runtime=7"),
    )
    submitted = (tmp_path / "submitted").read_text().splitlines()
    assert submitted == ["own_stage 123 7", "own_stage 4000 7"], run.output
    assert project.result("e/b/m") == b"1\n"
    copies = tmp_path.glob(".snakemake/longhaul/receipts/*/*.json")
    keys = {json.loads(path.read_text())["key"] for path in copies}
    assert keys == {receipt["key"] for receipt in project.receipts()}
