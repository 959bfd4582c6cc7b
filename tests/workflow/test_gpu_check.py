"""`make gpu-check` without a GPU, and its comparisons with a simulated one."""

import pytest
import torch

from benchmarks import gpu_check, gpu_speed
from tests.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="run `make gpu-check` itself")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu check")


@pytest.fixture(autouse=True)
def _on_one_thread(monkeypatch):
    monkeypatch.setattr(gpu_check, "THREADS", 1)


def test_each_model_resumes_to_the_same_bits_and_runs_by_cudas_rules(folder, capsys):
    assert gpu_check.check(folder)
    output = capsys.readouterr().out
    assert output.count(": the same bits") == output.count("; plain PyTorch") == 3
    assert "Passed, but ONLY THE CPU WAS CHECKED" in output

    data, on_cpu = (gpu_check.Copy(folder / name) for name in ("data", "unbroken"))
    with simulated_gpu():
        on_gpu = data.on("cuda", "gpu").unbroken()
    runs = [each["run"] for stage in ("train", "infer") for each in on_gpu.receipts(stage)]
    assert [(run["device"], run.get("nondeterministic")) for run in runs] == [
        ("simulated", None)
    ] * 6
    assert gpu_check.agrees_with_the_cpu(on_gpu, on_cpu)

    # The checks can fail: this one learns nothing.
    on_cpu.edit({"experiments.unet.train.lr": 1e-9})
    on_cpu.make("infer_unet")
    assert not gpu_check.resumes_to_the_same_bits(on_gpu, on_cpu, ["unet"])
    assert not gpu_check.have_like_losses("unet", on_cpu, on_gpu, "unet")


@pytest.mark.acceptance
def test_the_published_designs_and_the_solver_run_by_cudas_rules(tmp_path):
    data = gpu_check.Copy.with_data(tmp_path / "data", gpu_check.configured(is_small=False))
    with simulated_gpu():
        on_gpu = data.on("cuda", "gpu").unbroken()
    assert on_gpu.receipt("reconstruct", gpu_check.SOLVED)["run"]["device"] == "simulated"
    assert on_gpu.receipt("reconstruct", gpu_check.SOLVED)["facts"]["misfit"] < 0.05


def test_a_copy_beside_a_kernel_is_not_counted_twice():
    assert gpu_speed.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
