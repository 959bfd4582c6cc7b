"""Stages other than training that ask for a GPU."""

import uuid
from unittest import mock

import pytest
import torch

from longhaul.cluster.request import for_sbatch, rank_layout, stated
from longhaul.config.resources import Resources
from longhaul.stages import allocation
from longhaul.stages.main import _parse
from longhaul.store.description import read_description
from longhaul.training import gpus
from longhaul.training.distributed import ProcessGroup
from tests import scans
from tests.planned import in_order
from tests.simulated_gpu import cuda_driver
from tests.stages.bench import stage

pytestmark = pytest.mark.slow


def test_reconstruct_on_cuda_requests_a_gpu_and_does_not_run_without(bench):
    (bench.folder / "scan.npz.bz2").write_bytes(scans.packed(scans.members()))
    bench.config |= scans.miniature({"path": str(bench.folder / "scan.npz.bz2")})
    steps = bench.config["datasets"]["star"]["prepare"]
    for device, gres in (("auto", None), ("cuda", "gpu:1")):
        steps[1]["reconstruct"]["device"] = device
        plan = bench.plan()
        jobs = in_order(plan, plan.files_for(lambda plan: plan.shard("star")))
        (job,) = (each for each in jobs if each.stage == "reconstruct")
        resources = stated(Resources(**job.schedule["resources"]))
        assert for_sbatch(job.stage, resources, 8).get("gres") == gres
        assert rank_layout(job.stage, resources).gpus == bool(gres)
    with cuda_driver([]), mock.patch.object(torch.cuda, "init", side_effect=RuntimeError("No GPU")):
        error = bench.error("shard", "star")
    assert "reconstruct.device asks for a GPU, but none can be used: No GPU" in error


def test_a_local_command_sees_only_gpus_that_no_other_job_has(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    bench.stages(stage("s", "echo $CUDA_VISIBLE_DEVICES > seen", resources={"gpus": 2}))
    plan = bench.plan()
    (job,) = in_order(plan, [plan.jobs.need(task) for task in plan.runs["e"].tasks.values()])
    path = plan.jobs.invocation.description_path(job.output)
    monkeypatch.setattr(allocation, "log_to_file", mock.Mock())
    arguments = _parse([str(path), "--gpus", "2", "--log", "log"])
    with cuda_driver([uuid.uuid4() for _ in range(3)]):
        gpus.reserve(gpus.visible_gpus(), 1, ProcessGroup(), bool)
        with gpus._reserved.popitem()[1]:  # As if another process had the first.
            allocation.run_in_allocation(arguments, read_description(path), bench.clock)
    assert (bench.task("run") / "files" / "seen").read_text() == "5,6\n"
