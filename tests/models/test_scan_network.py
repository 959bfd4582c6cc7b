import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from benchmarks import plain
from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.layers import Separable, blockwise
from longhaul.models.ptychonn.network import build
from longhaul.models.ptychonn.rotation import Rotator
from longhaul.models.ptychonn.settings import PtychoNNSettings, ScanInference
from longhaul.models.ptychonn.synthesis import counted
from longhaul.prepare.step import UnfitError
from longhaul.training.devices import autocast
from longhaul.training.model import trained_tensors
from tests import scans
from tests.planned import Planned
from tests.undrawn import undrawn  # noqa: F401

DESIGNS = ["fast", "separable", "published"]


def settings(**changes):
    return PtychoNNSettings(name="ptychonn", **{"width": 2} | changes)


def network(shape=(16, 24), **changes):
    torch.manual_seed(0)
    return build(settings(**changes), {"frames": shape})


def batch(shape=(16, 24)):
    torch.manual_seed(1)
    labels = torch.polar(torch.rand(4, *shape), torch.randn(4, *shape).clamp(-3, 3))
    return {"frames": 9 * torch.rand(4, *shape), "labels": labels}


@pytest.mark.parametrize("shape", [(8, 8), (16, 24)])
def test_the_published_design_has_the_outputs_and_gradients_of_the_papers_layers(shape):
    ours, given = network(shape, design="published", input="counts", phase="absolute"), batch(shape)
    # The paper's loss is ours wherever a phase is off by less than half a turn.
    given["labels"] = torch.polar(given["labels"].abs(), given["labels"].angle() / 3)
    theirs = plain.PtychoNN(2)
    theirs.load_state_dict(trained_tensors(ours))
    torch.testing.assert_close(ours(given["frames"]), theirs(given["frames"]))
    ours.loss(given).backward()
    theirs.loss(given["frames"], given["labels"].abs(), given["labels"].angle()).backward()
    found, expected = ({n: p.grad for n, p in m.named_parameters()} for m in (ours, theirs))
    assert all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("design", "size"), [("fast", (8, 12)), ("separable", (8, 12)), ("published", (16, 24))]
)
def test_a_design_predicts_the_size_that_planning_expects(design, size):
    amplitude, phase = network(design=design)(batch()["frames"])
    assert amplitude.shape == phase.shape == (4, *size)
    assert settings(design=design).predicted((16, 24)) == size


def test_the_separable_transform_is_a_matrix_on_each_side_and_starts_as_the_identity():
    layer, images = Separable(16, 24), batch()["frames"][:, None]
    torch.testing.assert_close(layer(images), images)
    for weights in layer.parameters():
        weights.data.normal_(0, 0.03)
    expected = layer.GAIN**2 * layer.down @ images @ layer.across.T
    torch.testing.assert_close(layer(images), expected, rtol=1e-4, atol=1e-4)


def test_a_strided_convolution_is_a_product_with_each_block():
    layer, images = network().stem, batch()["frames"][:, None]
    torch.testing.assert_close(blockwise(layer, images), layer(images))


def test_the_fast_design_learns_from_the_middle_of_a_label_alone():
    given, model = batch(), network()
    middle = given | {"labels": given["labels"][:, 4:12, 6:18]}
    assert (
        model.loss(given)
        == model.loss(middle)
        != model.loss(given | {"labels": given["labels"].roll(1, 2)})
    )


@pytest.mark.parametrize("design", DESIGNS)
def test_a_batch_can_be_cut_between_any_samples(design):
    given, model = batch(), network(design=design)
    each = [model.loss({name: v[n : n + 1] for name, v in given.items()}) for n in range(4)]
    torch.testing.assert_close(model.loss(given), torch.stack(each).mean())


@pytest.mark.parametrize("design", DESIGNS)
def test_bf16_gives_float32_outputs_close_to_the_plain_ones(design):
    frames, model = batch()["frames"], network(design=design)
    with autocast(torch.device("cpu"), "bf16"):
        rounded = model(frames)
    torch.testing.assert_close(rounded, model(frames), rtol=0, atol=0.1)
    assert not torch.equal(rounded[1], model(frames)[1])


@pytest.mark.parametrize(
    ("design", "label", "cure"),
    [("published", (8, 8), "the same size$"), ("fast", (4, 4), "or the labels half of it$")],
)
def test_labels_of_another_size_are_refused_with_the_cure(design, label, cure):
    shapes = {"frames": (16, 16), "positions": (2,), "labels": label}
    with pytest.raises(UnfitError, match=cure):
        settings(design=design).check(shapes, training=True)


def test_no_more_can_be_stitched_than_is_predicted():
    infer, shapes = ScanInference(stitch_px=9), {"frames": (16, 16)}
    settings(design="published").check_inference(infer, shapes)
    with pytest.raises(UnfitError, match="stitch_px is 9, but a prediction is only 8×8"):
        settings().check_inference(infer, shapes)


@given(
    st.floats(0, 29), st.floats(0, 19), st.floats(0, 7), st.sampled_from([-1, 1]), st.floats(0.3, 2)
)
def test_a_turned_patch_is_scipys(row, column, angle, hand, zoom):
    image = np.random.default_rng(0).random((30, 40)).view(complex)
    cos, sin, size = np.cos(angle), np.sin(angle), (16, 11)
    turn = np.array([[cos, -sin * hand], [sin, cos * hand]]) / zoom
    offset = np.array([row, column]) - turn @ (np.array(size) // 2)
    expected = ndimage.affine_transform(image, turn, offset, size, order=1, mode="reflect")
    found = Rotator(image, size, zoom).patch(np.array([row, column]), angle, hand, zoom)
    np.testing.assert_allclose(found, expected, atol=3e-5)


def test_synthetic_counts_scatter_about_the_centred_far_field():
    random = np.random.default_rng(0)
    patch, probe = (3 * random.random((8, 16), np.float32).view(np.complex64) for _ in range(2))
    mean = np.fft.fftshift(np.abs(np.fft.fft2(patch * probe, norm="ortho")) ** 2)
    frames = np.array([counted(patch, probe[None], random) for _ in range(400)])
    assert np.abs((frames.mean(0) - mean) / np.sqrt(mean / 400)).max() < 4.5
    assert np.mean(frames.var(0) / mean) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_inference_in_half_precision_is_close_and_an_overflow_names_the_cure(tmp_path):
    arrays = scans.members(grid=(12, 6), frame_px=16)
    np.savez(tmp_path / "scan.npz", **arrays)
    np.savez(tmp_path / "hot.npz", **arrays | {"data": 1e12 * arrays["data"]})
    project = Planned(tmp_path, scans.miniature({"path": str(tmp_path / "scan.npz")}))
    project.config["datasets"]["star"]["prepare"] = steps = scans.steps(count=16, size=8)
    steps[1]["reconstruct"]["max_misfit"] = 1
    over = {"experiments.star.train.epochs": 1, "experiments.star.model.input": "standardised"}
    over["experiments.star.infer"] = {"match_flux": False, "refine": False, "max_misfit": 9}
    found = {}
    for precision in ("float32", "fp16"):
        over["experiments.star.infer.precision"] = precision
        project.run("infer", "star", over)
        found[precision] = json.loads((tmp_path / "results/star/metrics.json").read_text())
    assert 0 < abs(found["fp16"]["phase_mse"] / found["float32"]["phase_mse"] - 1) < 0.01
    over["datasets.hot.files.scan.path"] = str(tmp_path / "hot.npz")
    with pytest.raises(LonghaulError, match=r"infer\.precision is fp16.* datasets\.hot overflow"):
        project.run("infer", "star", over | {"experiments.star.infer.datasets": ["hot"]})
