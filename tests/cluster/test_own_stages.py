"""The program in docs/stages.md, on the cluster."""

import re
from contextlib import closing

import pytest

from tests.cluster.study import Study
from tests.project import Project
from tests.stages.test_manual import PAGE


@pytest.mark.acceptance
def test_a_users_command_outlasts_a_preemption_and_an_allocation(cluster, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    traced = program.replace("    step += 1\n", "    step += 1\n    print('step', step)\n")
    (tmp_path / "count.py").write_text(traced)
    count = {
        "name": "count",
        "command": "python {code}/count.py {params.steps} && echo done",
        "params": {"steps": 650},
        "code": ["count.py"],
        "save_s": 5,
        "success": [{"sh": "grep -x {params.steps} steps.txt"}],
    }
    hosts = {"name": "hosts", "command": "srun printenv SLURMD_NODENAME | sort > hosts"}
    stages = [count, hosts | {"resources": {"nodes": 2}}]
    config = {"experiments": {"e": {"run": stages, "resources": {"runtime": 1, "threads": 1}}}}
    project = Project.create(tmp_path, config)

    def steps():
        logs = project.store.glob("run/e.count-*/log.txt")
        return [int(n) for log in logs for n in re.findall(r"^step (\d+)", log.read_text(), re.M)]

    with closing(Study(project, cluster)) as study:
        command = study.type("--profile", "slurm", "run_e")
        # SLURM's accounting may give no reason for the end of an allocation of a few seconds.
        command.until(lambda: len(steps()) >= 100)
        (tmp_path / "count.py").write_text("an edit, which must not reach the job")
        cluster.occupy("urgent", 1)
        run = command.end()
    assert run.code == 0, run.output
    assert steps() == list(range(1, 651))
    assert project.result("e/count/steps.txt") == b"650"
    assert project.result("e/hosts/hosts") == b"n1\nn2\n"
    rows = project.receipts("run")[0]["run"]["allocations"]
    assert [row["why"] for row in rows] == ["preempted", "time", "finished"]
    assert len({row["job"] for row in rows}) == 1
