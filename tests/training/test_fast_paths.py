import subprocess
import sys
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longhaul import registry
from longhaul.importing import import_object
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.models.unet.settings import UNetSettings
from longhaul.preemption import Preemption
from longhaul.shards import Dataset
from longhaul.store.folders import TaskFolder
from longhaul.training import devices
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.distributed import ProcessGroup
from longhaul.training.loop import Trainer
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


class Waits(TorchDispatchMode):
    """Notes each operation that would wait for a GPU: its result is a number, or sizes a tensor."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if tags & set(operation.tags):
            self.found.append(str(operation))
        return operation(*arguments, **options or {})


SCAN = {"frames": torch.rand(2, 8, 8), "labels": torch.rand(2, 8, 8, dtype=torch.complex64)}
VOLUMES = {"magnitude": torch.rand(2, 32, 32, 32)}
IMAGES = {"image": torch.rand(2, 1, 8, 8), "label": torch.rand(2, 8, 8).round().long()}


@pytest.mark.parametrize(
    ("chosen", "batch", "precision"),
    [
        (PtychoNNSettings(name="ptychonn", width=2), SCAN, "fp16"),
        (PtychoNNSettings(name="ptychonn", width=2, design="published"), SCAN, "bf16"),
        (AutoPhaseNNSettings(name="autophasenn", size=32, width=1), VOLUMES, "float32"),
        (UNetSettings(name="unet", width=2, depth=1, image_shape=8), IMAGES, "float32"),
    ],
    ids=["fast", "published", "autophasenn", "unet"],
)
def test_nothing_in_a_step_waits_for_the_device(chosen, batch, precision):
    shapes = {name: tuple(values.shape[1:]) for name, values in batch.items()}
    model = import_object(registry.model(chosen.name).build)(chosen, shapes)
    recipe = TrainSettings(precision=precision, clip_grad_norm=1, ema_decay=0.9, warmup_steps=2)
    step = TrainStep("toy", model, recipe, CPU, ProcessGroup(), 2)
    with Waits() as waits:
        loss = step.train(batch, 2, TrainState())
        assert waits.found == []
        loss.item()
    assert len(waits.found) == 1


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
