import subprocess
import sys
import time

import pytest
import torch

from longhaul.preemption import Preemption
from longhaul.shards import Dataset
from longhaul.store.folders import TaskFolder
from longhaul.training import devices
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.distributed import ProcessGroup
from longhaul.training.loop import Trainer
from longhaul.training.model import Model
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep
from longhaul.training.train_state import TrainState
from tests.project import REPOSITORY
from tests.training.toys import Plain, build, fit

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("flags", "used"), [("avx2 fma", "float32"), ("avx2 avx512_bf16", "bf16"), (None, "float32")]
)
def test_auto_is_bf16_only_where_the_processor_has_it(data, apart, monkeypatch, flags, used):
    info = apart() / "cpuinfo"
    if flags:
        info.write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(devices, "CPU_INFO", info)
    monkeypatch.setattr(devices, "_has_bf16", devices._has_bf16.__wrapped__)
    assert devices.describe_device(CPU, "auto")["precision"] == used
    assert fit(data, apart(), precision="auto") == fit(data, apart(), precision=used)


def test_a_bottleneck_narrower_than_its_kernel_gets_the_right_gradient_in_bf16():
    class Narrow(Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv3d(32, 32, 3, padding=1)

        def loss(self, batch):
            return self.layer(batch["x"]).float().square().mean()

    gradients, batch = [], {"x": torch.randn(8, 32, 2, 2, 2, generator=torch.manual_seed(0))}
    for precision in ("float32", "bf16"):
        step = TrainStep(
            "toy", build(Narrow), TrainSettings(precision=precision), CPU, ProcessGroup(), 8
        )
        step.train(batch, 8, TrainState())
        gradients.append(step.model.layer.weight.grad)
    assert gradients[0].equal(gradients[1])


def test_the_wait_for_slow_batches_is_counted(data, folder):
    class Starved(Plain):
        def transforms(self, training):
            return [lambda batch, draws: time.sleep(0.05) or batch]

    checkpoints = Checkpoints(TaskFolder(folder), {}, lambda: None)
    chosen = TrainSettings(epochs=1, batch_size=6)
    trainer = Trainer(
        TrainStep("toy", build(Starved), chosen, CPU, ProcessGroup(), 26), checkpoints, Preemption()
    )
    train_state = trainer.fit(Dataset(data, "train"), None)
    assert 0 < train_state.waited_s < train_state.history[0]["seconds"]


def test_a_training_is_repeatable_without_importing_torchs_compiler(data, folder):
    script = (
        "import sys, torch; from longhaul.training.devices import open_device\n"
        "from tests.training.toys import fit; import longhaul.stages.train\n"
        "open_device('toy', 'cpu', 0, 1); fit(*sys.argv[1:])\n"
        "assert torch.are_deterministic_algorithms_enabled() and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, data, folder], cwd=REPOSITORY, check=True)
