"""The pieces that need no cluster, and the lease's use of one."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul import slurm
from longhaul.cluster import setup
from longhaul.cluster.request import batch_script, container_command, for_sbatch
from longhaul.config.load import load_config
from longhaul.config.resources import Resources, SiteResources
from longhaul.errors import LonghaulError
from longhaul.store.lease import holder, leased
from tests.cluster.slurm import wait_for
from tests.project import REPOSITORY


@given(st.integers(0, 400 * 86400))
def test_a_duration_reads_back_as_squeue_writes_it(seconds):
    days, hours, minutes = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60
    start = f"{days}-{hours:02}:" if days else f"{hours}:" if hours else ""
    assert slurm.seconds_in(f"{start}{minutes:0{2 if start else 1}}:{seconds % 60:02}") == seconds


def test_durations_that_are_words():
    assert [*map(slurm.seconds_in, ["UNLIMITED", "NOT_SET", "INVALID"])] == [None, None, 0]


def test_both_forms_of_an_exit_code():
    assert [*map(slurm.exit_code_in, ["19200", "75:0", "9", "0:9", "0"])] == [75, 75, -9, -9, 0]


def test_a_sites_banner_is_not_taken_for_the_job():
    assert slurm.submitted_id("You have 12 hours left\n4711;alps\nThank you\n") == "4711"


@given(st.integers(1, 16), st.integers(1, 8), st.booleans(), st.integers(1, 256))
def test_every_node_gets_as_many_ranks_as_gpus_and_no_more_threads_than_cores(
    nodes, each, on_gpus, cores
):
    asked = {"nodes": nodes, "gpu" if on_gpus else "tasks": nodes * each}
    request = for_sbatch("train", asked, cores)
    assert request.get("tasks_per_node", request.get("tasks", 1) // nodes) == each
    assert request.get("gres") == (f"gpu:{each}" if on_gpus else None)
    assert each <= request["cpus_per_task"] * each <= max(cores, each)


def test_inference_takes_one_gpu_and_the_rest_of_its_experiments_resources():
    site = SiteResources(account="a", partition="cpu", runtime=5)
    asked = Resources(gpus=8, nodes=2, ranks=8, partition="gpu").for_one_process().over(site)
    assert asked == Resources(gpus=1, nodes=1, account="a", partition="gpu", runtime=5)


def test_a_profiles_gpus_go_only_to_the_stages_that_use_them():
    requests = [for_sbatch(stage, {"gpu": 4}, 8) for stage in ("prepare", "train", "infer")]
    assert [request.get("gres") for request in requests] == [None, "gpu:4", "gpu:1"]


def test_an_image_runs_under_apptainer_with_the_store_bound(tmp_path):
    image = tmp_path / "my image.sif"
    image.touch()
    command = container_command(Resources(container=str(image)), str(tmp_path))
    assert (command[1], command[-1]) == ("exec", str(image))
    assert f"--bind={tmp_path}" in command


@pytest.mark.parametrize(
    ("variables", "drivers", "options"),
    [
        ("", "NVIDIA", set()),
        ("CUDA", "NVIDIA", {"--nv"}),
        ("ROCR", "AMD", {"--rocm"}),
        ("CUDA ROCR", "AMD", {"--rocm"}),
        ("CUDA ROCR", "AMD NVIDIA", {"--nv"}),
    ],
)
def test_an_image_is_given_the_nodes_kind_of_gpu(
    tmp_path, monkeypatch, variables, drivers, options
):
    for name in ("CUDA", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in variables.split():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", "0")
    for name in ("AMD", "NVIDIA"):
        device = tmp_path if name in drivers else tmp_path / "absent"
        monkeypatch.setattr(f"longhaul.cluster.request.{name}_DRIVER", device)
    assert {"--nv", "--rocm"} & {*container_command(Resources(container="a.sif"), ".")} == options


def test_a_setup_line_that_fails_stops_the_job(tmp_path):
    (tmp_path / "setup").write_text("echo one\nfalse\necho more\n")
    script = batch_script(["echo one", "false"], tmp_path / "setup", 1, "echo two")
    assert subprocess.run(["bash", "-c", script], capture_output=True).stdout == b"one\n"


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ("{gpus: 3, nodes: 2}", "all nodes together"),
        ("{gpus: 2, ranks: 4}", "one rank for each GPU"),
        ("{gpu_model: a100}", "Add `gpus: 1`"),
        ("{sbatch: --mail-type END}", "as --name=value"),
        ("{runtime: 1:30:00}", "runtime"),
    ],
)
def test_resources_that_make_no_sense(tmp_path, resources, words):
    (tmp_path / "mine.yaml").write_text(f"experiments: {{ptychonn: {{resources: {resources}}}}}")
    with pytest.raises(LonghaulError, match=r"mine\.yaml.*resources") as error:
        load_config([REPOSITORY / "config" / "config.yaml", tmp_path / "mine.yaml"])
    assert words in str(error.value)


def test_an_account_of_digits_stays_as_typed(tmp_path):
    (tmp_path / "mine.yaml").write_text("resources: {account: 0012_30, partition: 1e3}")
    site = load_config([tmp_path / "mine.yaml"]).resources
    assert (site.account, site.partition) == ("0012_30", "1e3")


def test_a_lease_passes_on_once_slurm_has_ended_its_owners_job(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    monkeypatch.setattr("longhaul.store.lease.ASK_SLURM_EVERY_S", 0.01)
    job = cluster.occupy("main", 600)
    wait_for(lambda: slurm.find(job).state == "RUNNING")
    with leased(tmp_path):
        (claim,) = tmp_path.glob("*.claim")

        def holder_from(cluster_name):
            owner = {"cluster": cluster_name, "id": job, "restarts": 0}
            elsewhere = json.loads(claim.read_text()) | {"machine": "another", "job": owner}
            claim.write_text(json.dumps(elsewhere))
            return holder(tmp_path)

        assert f"(job {job})" in holder_from("longhaul")
        with monkeypatch.context() as requeued:
            requeued.setenv("SLURM_JOB_ID", job)
            assert holder_from("longhaul")
            requeued.setenv("SLURM_RESTART_COUNT", "1")
            wait_for(lambda: holder_from("longhaul") is None, 5)
        cluster.run("scancel", job)
        wait_for(lambda: holder_from("longhaul") is None, 30)
        assert holder_from("a cluster with ids of its own")


def test_a_clusters_modules_do_not_stop_a_machine_that_has_none(tmp_path):
    lines = ["module load cuda/12.6", "export AFTER=yes"]
    setup.write_lines(lines, tmp_path / "setup")
    script = "\n".join([*setup.sourcing(lines, tmp_path / "setup"), 'echo "$AFTER $PATH"'])
    # Like Debian's, this profile replaces PATH.
    (tmp_path / "profile").write_text("PATH=/elsewhere")
    script = script.replace("/etc/profile", str(tmp_path / "profile"))
    done = subprocess.run(["bash", "-c", script], capture_output=True, env={"PATH": "/bin"})
    assert done.stdout == b"yes /bin\n"
    assert b"skipped 'module load cuda/12.6'" in done.stderr
