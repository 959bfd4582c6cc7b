import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from longhaul.models.autophasenn.network import build
from longhaul.models.autophasenn.physics import FarField
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings
from longhaul.prepare.step import UnfitError
from tests import volumes

SPACE = (1, 2, 3)


def network(**changes):
    torch.manual_seed(0)
    return build(AutoPhaseNNSettings(name="autophasenn", **{"size": 32, "width": 2} | changes), {})


@pytest.fixture(scope="module")
def batch():
    pairs = [volumes.noisy(volumes.diffraction(seed, 16), 32) for seed in range(2)]
    magnitudes, objects = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
    return {"magnitude": magnitudes.float(), "object": objects.to(torch.complex64)}


def far_field(amplitude, phase):
    padded = nn.functional.pad(torch.polar(amplitude, phase), [amplitude.shape[-1] // 2] * 6)
    return torch.fft.fftshift(torch.fft.fftn(padded, dim=SPACE), SPACE).abs()


def as_published(width, strided):
    """The paper's layers, from torch's own."""

    def unit(layer):
        return [layer, nn.LeakyReLU(0.01), nn.BatchNorm3d(layer.out_channels)]

    def plain(before, after, stride=1):
        return unit(nn.Conv3d(before, after, 3, stride, 1))

    def down(n):
        return plain(n, n, 2) if strided else [*plain(n, n), nn.MaxPool3d(2)]

    def up(n):
        if strided:
            return unit(nn.ConvTranspose3d(n, n, 3, 2, 1, 1))
        return [*plain(n, n), nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True)]

    def decoder(activation):
        blocks = [[*plain(2 * n, n), *up(n)] for n in (4 * width, 2 * width, width)]
        layers = [layer for block in blocks for layer in block]
        return nn.Sequential(*layers, nn.Conv3d(width, 1, 3, padding=1), activation)

    sizes = [1, width, 2 * width, 4 * width, 8 * width]
    encoder = [each for n in range(4) for each in (*plain(*sizes[n : n + 2]), *down(sizes[n + 1]))]
    parts = {"decoder1": decoder(nn.Sigmoid()), "decoder2": decoder(nn.Tanh())}
    return nn.ModuleDict({"encoder": nn.Sequential(*encoder)} | parts)


@pytest.mark.parametrize("loss", ["unsupervised", "supervised"])
@pytest.mark.parametrize("strided", [False, True])
def test_the_published_design_has_the_loss_and_gradients_of_the_papers_layers(batch, strided, loss):
    kinds = {"down": "stride", "up": "transposed"} if strided else {}
    ours, theirs = network(loss=loss, support=0.45, **kinds), as_published(2, strided)
    ours.load_state_dict(theirs.state_dict())
    # In our layout, in which batch norm rounds differently.
    code = theirs.to(memory_format=torch.channels_last_3d).encoder(batch["magnitude"][:, None])
    amplitude, phase = theirs.decoder1(code)[:, 0], torch.pi * theirs.decoder2(code)[:, 0]
    support, l1 = amplitude >= 0.45, nn.functional.l1_loss
    assert 0 < support.float().mean() < 1
    if loss == "unsupervised":
        expected = l1(far_field(amplitude * support, phase), batch["magnitude"])
    else:
        expected = l1(far_field(amplitude, phase), batch["magnitude"])
        amplitude, phase, support = (
            nn.functional.pad(v, [8] * 6) for v in (amplitude, phase, support)
        )
        expected += l1(amplitude, batch["object"].abs())
        expected += l1(phase * support, batch["object"].angle() * support)
    found = ours.loss(batch)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (found + expected).backward()
    for name in ("encoder.0.weight", "decoder1.0.weight", "decoder2.0.weight"):
        one, other = ours.get_parameter(name).grad, theirs.get_parameter(name).grad
        assert (one - other).norm() < 1e-2 * other.norm()


@pytest.mark.slow
def test_the_bare_name_gives_the_published_size():
    with torch.device("meta"):
        networks = build(AutoPhaseNNSettings(name="autophasenn"), {}), as_published(32, False)
    ours, theirs = ({n: p.shape for n, p in each.named_parameters()} for each in networks)
    assert ours == theirs


@settings(max_examples=10, deadline=None, derandomize=True)
@given(side=st.sampled_from([2, 6, 16]), seed=st.integers(0, 99))
def test_the_physics_layer_and_its_gradient_are_those_of_a_padded_fft(side, seed):
    torch.manual_seed(seed)
    inputs = [torch.rand(2, side, side, side, requires_grad=True) for _ in range(2)]
    found, expected = FarField(side)(*inputs), far_field(*inputs)
    assert torch.allclose(found, expected, atol=1e-5 * expected.max().item())
    weights = torch.rand_like(found)
    ours, theirs = (torch.autograd.grad(each, inputs, weights) for each in (found, expected))
    assert all((a - b).norm() < 1e-3 * b.norm() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("design", ["published", "compact"])
@pytest.mark.parametrize("scale", ["none", "peak", "energy"])
def test_an_empty_prediction_leaves_every_gradient_finite(batch, design, scale):
    model = network(design=design, scale=scale, error="chi2")
    model.decoder1[-1].bias.data -= 100
    model.loss(batch).backward()
    assert not model(batch["magnitude"])[0].any()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("design", ["published", "compact"])
@pytest.mark.parametrize("scale", ["none", "peak", "energy"])
def test_only_a_scaled_network_is_blind_to_the_units(batch, design, scale):
    model = network(design=design, scale=scale)
    losses = [model.loss({"magnitude": batch["magnitude"] * gain}).item() for gain in (1, 1e4)]
    assert (losses[1] == pytest.approx(losses[0], rel=1e-3)) == (scale != "none")


def test_the_sign_of_a_zero_in_the_truth_is_no_phase(batch):
    model, truth = network(loss="supervised"), batch["object"]
    masked = torch.where(truth == 0, torch.tensor(complex(-0.0, 0.0)), truth)
    assert model.loss(batch | {"object": masked}) == model.loss(batch)


def test_the_supervised_chi2_takes_the_truth_and_its_twin_alike(batch):
    model = network(design="compact", loss="supervised", error="chi2")
    twin, other = batch["object"].flip(SPACE).conj().resolve_conj(), batch["object"].roll(1, 1)
    losses = [
        model.loss(batch | {"object": each}).item() for each in (batch["object"], twin, other)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[2] != pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize("design", ["published", "compact"])
def test_under_mixed_precision_the_physics_stays_in_float32(batch, design):
    model, seen = network(design=design, error="chi2", loss="supervised"), []
    model.physics.register_forward_hook(lambda _, given, out: seen.extend([*given, out]))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(batch)
    amplitude, phase, found = seen
    assert torch.allclose(found, far_field(amplitude, phase), atol=1e-5 * found.max().item())
    assert loss.item() == pytest.approx(model.loss(batch).item(), rel=0.1)


def test_the_compact_design_can_be_cut_between_any_samples(batch):
    model = network(design="compact", scale="energy", error="chi2", size=32)
    alone = [model.loss({"magnitude": each[None]}).item() for each in batch["magnitude"]]
    assert model.separable
    assert model.loss(batch).item() == pytest.approx(np.mean(alone), rel=1e-4)


@pytest.mark.parametrize("design", ["published", "compact"])
def test_another_size_gives_a_crystal_of_half_its_side(design):
    outputs = network(design=design, size=48, width=1)(torch.rand(1, 48, 48, 48))
    assert [each.shape for each in outputs] == [(1, 24, 24, 24)] * 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"diffraction": (32,) * 3}, "add an upsample step"),
        ({"intensity": None}, "add a centre step"),
        ({"magnitude": None}, "the supervised loss needs the field object"),
        ({"magnitude": (64, 64, 32), "object": None}, "64×64×64, not 64×64×32"),
    ],
)
def test_samples_that_do_not_fit_are_refused_with_the_cure(shapes, message):
    with pytest.raises(UnfitError, match=message):
        AutoPhaseNNSettings(name="autophasenn", loss="supervised").check(shapes, training=True)
