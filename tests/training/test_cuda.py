"""What a step would do on CUDA, as far as tests/simulated_gpu.py can show it on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from longhaul import registry
from longhaul.config.models import ModelChoice
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.models.custom.network import CustomModel
from longhaul.models.custom.settings import CustomModelSettings
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.training.data import epoch_batches, loader_for
from longhaul.training.devices import open_device
from longhaul.training.distributed import ProcessGroup
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep
from longhaul.training.train_state import TrainState
from longhaul.usercode.running import running_from
from tests.simulated_gpu import GPU, KERNELS, listed_by_torch, simulated_gpu

pytestmark = pytest.mark.slow

random = np.random.default_rng(0)
SCAN = {"frames": random.random((2, 8, 8), "f4"), "labels": np.ones((2, 8, 8), "c8")}
SCAN["valid"] = np.ones((2, 8, 8), bool)
VOLUMES = {"magnitude": random.random((2, 32, 32, 32), "f4")}
VOLUMES["object"] = VOLUMES["magnitude"].astype("c8")
IMAGES = {"image": random.random((2, 1, 8, 8), "f4"), "label": random.integers(2, size=(2, 8, 8))}

PTYCHONN = {"name": "ptychonn", "width": 2}
AUTOPHASENN = {"name": "autophasenn", "size": 32, "width": 1}
UNET = {"name": "unet", "width": 2, "depth": 1, "image_shape": 8}
BUILT_IN = [
    (PTYCHONN, SCAN),
    (PTYCHONN | {"design": "published", "input": "counts", "phase": "absolute"}, SCAN),
    (AUTOPHASENN | {"loss": "supervised"}, VOLUMES),
    (
        AUTOPHASENN | {"design": "compact", "down": "stride", "up": "transposed", "error": "chi2"},
        VOLUMES,
    ),
    *(
        (UNET | {"loss": loss, "ignore_label": ignored}, IMAGES)
        for loss, ignored in [("bce", None), ("ssce_dice", None), ("bce", 9), ("ssce_dice", 9)]
    ),
]
RECIPE = {"clip_grad_norm": 1, "clip_grad_value": 1, "ema_decay": 0.9, "warmup_steps": 2}
RECIPE |= {"metrics": {"count": "tests.training.test_cuda:count"}, "batch_size": 2}


def count(output, target):
    return len(target)


@pytest.fixture
def gpu():
    with simulated_gpu() as gpu, running_from(None):
        assert open_device("toy", "cuda", 0, 1) == GPU
        yield gpu


def waits_of_steps(gpu, folder, model, samples, **recipe):
    """Of two training steps and one of validation, in torch's strict mode."""
    write_manifest(folder, [write_shard(folder / "0.h5", [samples], 2)])
    data, settings, state = Dataset(folder), TrainSettings(**RECIPE | recipe), TrainState()
    model.set_up(data, settings, GPU, 1)
    step = TrainStep("toy", model, settings, GPU, ProcessGroup(), 2)
    gpu.waits.clear()
    for training in (True, True, False):
        loader = partial(loader_for, model.train(training), data, settings, training=training)
        batch = next(epoch_batches(loader, GPU, 0, 0))
        loss = (step.train if training else step.evaluate)(batch, 2, state)
        state.done += 1
    waits = list(gpu.waits)
    assert loss.is_cuda
    assert np.isfinite(loss.item())
    return waits


def users_model(module, loss, samples=IMAGES):
    settings = CustomModelSettings(name="net.py:Net", input="image", target="label", loss=loss)
    return CustomModel(settings, module, {name: each.shape[1:] for name, each in samples.items()})


@pytest.mark.parametrize(("chosen", "samples"), BUILT_IN, ids=lambda each: each.get("name", ""))
def test_a_built_in_model_uses_only_deterministic_kernels_and_never_waits(
    gpu, tmp_path, chosen, samples
):
    settings = ModelChoice.model_validate({"model": chosen}).model
    if getattr(settings, "down", None) == "pool" and KERNELS["MaxPool3d"] in listed_by_torch():
        pytest.skip("this torch, which is older than the pinned one, has no such MaxPool3d")
    shapes = {name: values.shape[1:] for name, values in samples.items()}
    model = import_object(registry.model(settings.name).build)(settings, shapes)
    assert waits_of_steps(gpu, tmp_path, model, samples, precision="fp16") == []


@pytest.mark.parametrize("loss", ["mse", "l1", "bce", "cross_entropy"])
def test_a_built_in_loss_uses_only_deterministic_kernels_and_never_waits(gpu, tmp_path, loss):
    model = users_model(nn.Conv2d(1, 1 + (loss == "cross_entropy"), 1), loss)
    assert waits_of_steps(gpu, tmp_path, model, IMAGES, optimizer="AdamW", micro_batch_size=1) == []


@pytest.mark.parametrize(("loss", "fix"), [("bce", "from 0 to 1"), ("cross_entropy", "2 classes")])
def test_a_target_out_of_range_is_refused_in_training_and_in_scoring(gpu, tmp_path, loss, fix):
    samples = IMAGES | {"label": 2 * IMAGES["label"]}
    module = nn.Conv2d(1, 1 + (loss == "cross_entropy"), 1)
    with pytest.raises(LonghaulError, match=f"label has values from 0 to 2.*{fix}"):
        waits_of_steps(gpu, tmp_path, users_model(module, loss), samples)
    with pytest.raises(LonghaulError, match=fix):
        users_model(module, loss).loss({n: torch.tensor(v, device=GPU) for n, v in samples.items()})


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: functional.avg_pool3d(x[None], 1),
        lambda x: functional.adaptive_avg_pool2d(x, 2),
        lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=True),
        lambda x: functional.cross_entropy(x, x[:, 0].long()),
        lambda x: x.cumsum(0),
    ],
)
def test_the_simulation_refuses_what_torch_lists(gpu, operation):
    with pytest.raises(RuntimeError, match="does not have a deterministic"):
        operation(torch.rand(2, 3, 4, 4, device=GPU, requires_grad=True)).sum().backward()


def test_the_simulation_notices_waits_and_mixed_devices(gpu):
    values = torch.rand(3, device=GPU)
    for waiting in (
        lambda: bool(values.any()),
        lambda: values[values > 0],
        values.cpu,
        values.tolist,
        lambda: torch.tensor([1], device=GPU),
    ):
        gpu.waits.clear()
        waiting()
        assert gpu.waits
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(TypeError):
        np.abs(values)
