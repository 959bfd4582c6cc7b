"""What the config and the profile ask for reaches SLURM."""

import hashlib
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests import scans
from tests.cluster.study import RESOURCES, Study
from tests.project import LONGHAUL, Project
from tests.server import Server


def shown(study, job):
    return dict(re.findall(r"(\S+?)=(\S*)", study.cluster.run("scontrol", "show", "job", job)))


def test_from_a_url_with_a_sites_profile_setup_and_container(cluster, tmp_path, unbroken):
    packed = scans.packed(scans.members())
    with Server() as server:
        source = {"url": server.serve("scan", packed), "sha256": hashlib.sha256(packed).hexdigest()}
        config = yaml.safe_load((unbroken.folder / "config" / "config.yaml").read_text())
        config["datasets"]["star"]["files"]["scan"] = source
        study = Study(Project.create(tmp_path, config), cluster)
        with (tmp_path / "slurm" / "profile.yaml").open("a") as profile:
            profile.write("default-resources: {slurm_account: other, runtime: 7, mem_mb: 900}\n")
        # Stands in for an image: it is what puts `python` on the path.
        (tmp_path / "enter").write_text('echo inside >> seen; PATH=$BIN:$PATH exec "$@"')
        over = {
            "resources.setup": ["echo $SLURM_JOB_NAME >> seen"],
            "resources.account": "beamline",
            f"{RESOURCES}.container": "sh enter",
            f"{RESOURCES}.partition": "scavenge",
            f"{RESOURCES}.mem_mb": 1500,
            f"{RESOURCES}.sbatch": ["--nice=5"],
        }
        run = study.train(over, env={"BIN": str(Path(sys.executable).parent)}).end()
    assert run.code == 0, run.output
    study.equals(unbroken)

    seen = [line.split("-")[0] for line in (tmp_path / "seen").read_text().splitlines()]
    assert seen == ["decompress", "reconstruct", "prepare", "shard", "train", "inside"]
    assert study.project.receipts("download")[0]["run"]["allocations"][0]["job"] is None
    assert study.project.receipts("train")[0]["run"]["container"] == ["sh", "enter"]
    keys = ("Account", "Partition", "TimeLimit", "MinMemoryNode", "Nice", "NumTasks")
    shard, train = (shown(study, job) for job in sorted(study.jobs(), key=int)[-2:])
    assert [shard[key] for key in keys] == ["beamline", "main", "00:07:00", "900M", "0", "1"]
    assert [train[key] for key in keys] == ["beamline", "scavenge", "00:07:00", "1500M", "5", "1"]


def test_sbatchs_variables_hold_where_the_config_says_nothing(study):
    study.cluster.occupy("urgent", 600)
    env = {"SBATCH_PARTITION": "scavenge", "SBATCH_ACCOUNT": "other", "SBATCH_TIMELIMIT": "9"}
    study.train(env=env).says("submitted with SLURM jobid")
    job = shown(study, *study.jobs())
    assert (job["Partition"], job["Account"], job["TimeLimit"]) == ("scavenge", "other", "00:09:00")


def test_doctor_asks_slurm_and_submits_nothing(study):
    def doctor(partition):
        words = ("doctor", "--profile", "slurm", "train_star")
        over = {f"{RESOURCES}.partition": partition}
        return study.project.attempt(*words, over=over, env=study.cluster.env, program=LONGHAUL)

    good, bad = doctor("scavenge"), doctor("nowhere")
    assert (good.code, bad.code, study.jobs()) == (0, 1, [])
    assert "in partition scavenge" in good.output
    assert "invalid partition" in bad.output.lower()


def test_gpus_are_spread_over_the_nodes_with_a_rank_for_each(study):
    asked = {"gpus": 4, "gpu_model": "dummy", "nodes": 2, "threads": 3}
    study.cluster.occupy("urgent", 600)
    command = study.train({RESOURCES: asked})
    command.says("submitted with SLURM jobid")
    job = shown(study, *study.jobs())
    assert job["TresPerNode"] == "gres:gpu:dummy:2"
    assert (job["NumNodes"], job["NumTasks"], job["CPUs/Task"]) == ("2-2", "4", "3")
    assert job["NtasksPerN:B:S:C"].startswith("2:")
    assert (job["TimeLimit"], job["MinMemoryNode"]) == ("01:00:00", "4000M")


def test_a_profiles_gpu_is_given_to_the_job_and_never_replaced_by_the_cpu(study):
    with (study.folder / "slurm" / "profile.yaml").open("a") as profile:
        profile.write("default-resources: {gpu: 1}\n")
    over = {"resources.setup": "export CUDA_VISIBLE_DEVICES="}
    run = study.train(over).end()
    assert "experiments.star.resources.gpus asks for a GPU" in run.error
    assert "gres/gpu=1" in shown(study, *study.jobs())["TRES"]


@pytest.mark.acceptance
def test_a_job_waits_if_one_of_its_partitions_would_do(study):
    study.cluster.occupy("urgent", 15)
    study.speed_up()
    run = study.train({f"{RESOURCES}.partition": "main,brief"}).end()
    assert run.code == 0, run.output
