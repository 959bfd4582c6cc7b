"""The rules as a module in someone else's Snakefile, as the manual shows it."""

import os
import re
import shlex
import shutil

import pytest
import yaml

from longhaul.config.layers import overlay
from tests.cluster import slurm
from tests.install.conftest import TINY
from tests.project import REPOSITORY, Project, nested

(MANUAL,) = re.findall(
    r"```python\n(.*?)```", (REPOSITORY / "docs/installing.md").read_text(), re.S
)
TRAIN = "imaging.experiments.ptychonn.train"
# A second module, one rule changed, and a rule whose name is also one of longhaul's.
MORE = """
module other:
    snakefile: SNAKEFILE
    config: config["other"]

use rule * from other as other_*

use rule train from imaging as imaging_train with:
    priority: 5

rule download:
    input: rules.other_shard_ptychonn.input
    output: "mine.txt"
    run: open(output[0], "w").close()

rule copy:
    input: imaging.result("notes/write/a.txt")
    output: "copy.txt"
    shell: "cp {input} {output}"
"""


@pytest.fixture
def host(tmp_path):
    ours = overlay(yaml.safe_load((REPOSITORY / "config/config.yaml").read_text()), TINY)
    stage = {"name": "write", "command": "echo first > a.txt"}
    ours["experiments"]["notes"] = {"run": [stage]}
    other = overlay(ours, nested({"datasets.ptychonn.split.val": 0.3}))
    config = {"samples": ["a", "b"], "imaging": ours, "other": other}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "Snakefile").write_text(MANUAL + MORE)
    return Project(tmp_path)


def test_a_rule_of_ones_own_follows_the_results(host):
    host.run("-c1", "copy")
    assert (host.folder / "copy.txt").read_text() == "first\n"
    assert (host.folder / "imaging/results/notes/write/a.txt").is_file()
    assert not host.store.exists()
    (record,) = host.folder.glob("imaging/store/names/config-*")
    assert "run notes.write" in record.read_text()
    assert not list(host.folder.glob(".snakemake/longhaul/runs/*"))
    assert host.run("-n", "copy").did_nothing

    over = {"imaging.experiments.notes.run": [{"name": "write", "command": "echo second > a.txt"}]}
    run = host.run("-n", "copy", "summary", "download", over=over)
    rules = set(re.findall(r"^(\w+) +\d+$", run.output, re.MULTILINE))
    assert {"copy", "imaging_infer", "summary", "other_shard", "download"} <= rules
    assert "other_train" not in rules


@pytest.mark.acceptance
def test_going_back_to_old_settings_renews_it_too(host):
    summaries = []
    for lr in (0.001, 0.1, 0.001):
        run = host.run("-c1", "summary", over={f"{TRAIN}.lr": lr})
        summaries.append((host.folder / "summary.txt").read_text())
    assert summaries[0] == summaries[2] != summaries[1]
    assert run.stages == []
    host.run("-c1", "imaging_infer_ptychonn", over={f"{TRAIN}.lr": 0.1})
    host.run("-c1", "summary", over={f"{TRAIN}.lr": 0.1})
    assert (host.folder / "summary.txt").read_text() == summaries[1]


@pytest.mark.acceptance
def test_a_fault_is_one_message_there_too(host):
    run = host.attempt("-n", over={f"{TRAIN}.epoch": 1})
    assert run.error.startswith("The config of module imaging: experiments.ptychonn.train.epoch")
    run = host.attempt("-c1", "summary", over={f"{TRAIN}.lr": 1e30, f"{TRAIN}.epochs": 3})
    assert "lr" in run.error


@pytest.mark.acceptance
def test_it_runs_on_a_cluster_beside_ones_own_rules(host):
    if reason := slurm.obstacle():
        pytest.skip(reason)
    with slurm.Cluster() as cluster:
        # The plugin drops SLURM_CONF before srun, and this cluster has no config in /etc.
        srun = host.folder / "bin" / "srun"
        srun.parent.mkdir()
        command = ["env", f"SLURM_CONF={cluster.env['SLURM_CONF']}", shutil.which("srun")]
        srun.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        srun.chmod(0o755)
        env = cluster.env | {"PATH": f"{srun.parent}:{cluster.env.get('PATH', os.environ['PATH'])}"}
        words = ("summary", "download", "--executor", "slurm", "--jobs", "4")
        run = host.attempt(*words, "--seconds-between-status-checks", "2", env=env)
        jobs = cluster.run("squeue", "-h", "-t", "all", "-o", "%k")
    logs = [path.read_text() for path in host.folder.glob(".snakemake/slurm_logs/*/*.log")]
    assert run.code == 0, "\n".join([run.output, *logs])
    assert "phase_correlation" in (host.folder / "summary.txt").read_text()
    assert all(f"rule_{name}" in jobs for name in ("imaging_train", "other_shard", "download"))
    assert "publish" not in jobs
    assert "localrules" not in run.output
