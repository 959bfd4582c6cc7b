import json

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.loader.transforms import LOSSES, NORMALISATIONS, Labels
from longhaul.models.unet.inputs import class_indices, normalised
from longhaul.models.unet.losses import loss_of, masked_loss_of
from longhaul.models.unet.network import build
from longhaul.models.unet.scoring import pixel_counts, summary
from longhaul.models.unet.settings import UNetSettings
from longhaul.models.unet.tiles import Tiling
from longhaul.shards import write
from tests.pictures import folder_project, grey, save, write_pairs

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


def network(**settings):
    torch.manual_seed(0)
    settings = UNetSettings(name="unet", width=8, depth=1, image_shape=8, **settings)
    return build(settings, {"image": (1, 12, 20), "label": (12, 20)})


@given(sizes, sizes, st.floats(0, 0.75))
def test_tiles_give_each_pixel_once_and_away_from_their_inner_edges(shape, tile, overlap):
    tiling, image = Tiling(shape, tile, overlap), np.arange(1, 1 + np.prod(shape)).reshape(shape)
    total, margin = np.zeros_like(image), [int(side * overlap) // 2 for side in tile]
    is_inner = np.zeros(tile, bool)
    is_inner[margin[0] : tile[0] - margin[0], margin[1] : tile[1] - margin[1]] = True
    from_inner = np.zeros(shape, bool)
    for number in range(len(tiling)):
        given_pixels = np.zeros_like(image)
        tiling.paste(tiling.cut(image, number), number, given_pixels)
        tiling.paste(is_inner, number, from_inner)
        total += given_pixels
    np.testing.assert_array_equal(total, image)
    assert from_inner[margin[0] : shape[0] - margin[0], margin[1] : shape[1] - margin[1]].all()


def test_each_loss_is_what_its_name_says():
    logits, classes = torch.randn(2, 3, 4, 5), torch.from_numpy(grey(0, (2, 4, 5)) % 3).long()
    entropy, planes = functional.cross_entropy(logits, classes), functional.one_hot(classes)
    planes, shares = planes.movedim(-1, 1).float(), logits.softmax(1)
    dice = [
        (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)
        for p, t in zip(shares.flatten(0, 1), planes.flatten(0, 1), strict=True)
    ]
    binary = -torch.where(planes > 0, logits.sigmoid(), 1 - logits.sigmoid()).log()
    expected = {
        "ssce": entropy,
        "ssce_dice": entropy + 1 - sum(dice) / 6,
        "multilabel_bce": binary.mean(),
    }
    for name, value in expected.items():
        labels = torch.from_numpy(Labels(name, 3)({"label": classes.numpy()})["label"])
        torch.testing.assert_close(loss_of(name, logits, labels), value)
    torch.testing.assert_close(loss_of("bce", logits[:, 1:2], planes[:, 1:2]), binary[:, 1].mean())


@pytest.mark.parametrize(
    ("loss", "normalise"),
    list(zip(LOSSES, ("zero_centered", "zero_one", "standard_score", "zero_one"), strict=True)),
)
@pytest.mark.slow
def test_each_loss_learns_through_crops_and_turns_and_predicts_any_size(tmp_path, loss, normalise):
    count = 2 if loss == "bce" else 3
    model = network(loss=loss, normalise=normalise, num_classes=count)
    classes, unseen = grey(0, (8, 12, 20)) % count, grey(1, (1, 7, 29)) % count
    samples = write(tmp_path / "d", {"image": classes * 100, "label": classes}, progress=False)
    loader = Loader(samples, 8, transforms=model.transforms(True))
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for epoch in range(50):
        for batch in loader.epoch(epoch):
            optimiser.zero_grad()
            model.loss({name: torch.as_tensor(each) for name, each in batch.items()}).backward()
            optimiser.step()
    found, confidence = model.eval().predict(unseen * 100)
    assert (found == unseen).mean() > 0.95
    assert 0.8 < confidence.mean() <= confidence.max() <= 1


@pytest.mark.parametrize("name", LOSSES)
def test_ignored_pixels_are_in_no_loss_however_the_batch_is_cut(name):
    count = 2 if name == "bce" else 3
    logits = torch.randn(4, 1 if name == "bce" else 3, 4, 6, requires_grad=True)
    classes = grey(0, (4, 4, 6)) % count
    labels = torch.from_numpy(classes).long()
    labels[0, :, 2:] = labels[1, :, 5:] = labels[2] = -1
    whole = masked_loss_of(name, -1, logits, labels)
    (gradient,) = torch.autograd.grad(whole, logits)
    assert ((gradient == 0) == (labels[:, None] == -1)).all()
    planes = torch.from_numpy(Labels(name, count)({"label": classes})["label"])
    labelled = ((0, 2), (1, 5), (3, 6))
    alone = [loss_of(name, logits[[n], ..., :k], planes[[n], ..., :k]) for n, k in labelled]
    torch.testing.assert_close(whole, sum(alone) / 4)
    first, rest = (masked_loss_of(name, -1, logits[r], labels[r]) for r in ([0], [1, 2, 3]))
    torch.testing.assert_close(whole, (first + 3 * rest) / 4)


def test_a_small_image_is_padded_with_the_ignored_label(tmp_path):
    label = np.array([[[0, 1, 255, 1]] * 2], np.uint8)
    samples = write(tmp_path / "d", {"image": grey(0, (1, 2, 4)), "label": label}, progress=False)
    (batch,) = Loader(samples, 1, transforms=network(ignore_label=255).transforms(False)).epoch(0)
    np.testing.assert_array_equal(
        batch["label"][0], np.pad(label[0], ((3, 3), (2, 2)), constant_values=255)
    )


@pytest.mark.parametrize(
    "loss", ["ssce_dice", {"name": "torch.nn:CrossEntropyLoss", "params": {"ignore_index": -1}}]
)
def test_a_workflow_scores_only_the_labelled_pixels(tmp_path, loss):
    write_pairs(tmp_path / "data", [1, 2])
    masks = np.where(np.arange(20) < 7, 9, np.stack([grey(1), grey(2)]) // 128 * 200)
    for number, mask in enumerate(masks.astype(np.uint8), 1):
        save(tmp_path / "data" / "label" / f"{number}.png", mask)
    project = folder_project(tmp_path, prepare=[{"classes": {"values": [0, 200], "ignore": [9]}}])
    with pytest.raises(LonghaulError, match=r"holds -1, .* set model\.ignore_label"):
        project.run("infer", "e")
    project.run("infer", "e", {"experiments.e.model": {"ignore_label": -1, "loss": loss}})
    with h5py.File(tmp_path / "results" / "e" / "predictions.h5") as file:
        right = (file["classes"][:] * 200 == masks)[..., 7:]
    metrics = json.loads((tmp_path / "results" / "e" / "metrics.json").read_text())
    assert metrics["accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize("share", [slice(1, 3), slice(0, 0)])
def test_a_ranks_share_of_a_batch_is_augmented_as_in_the_whole_batch(tmp_path, share):
    images, steps = grey(0, (4, 12, 20)), network(brightness=0.2).transforms(True)
    samples = write(tmp_path / "d", {"image": images, "label": images % 2}, progress=False)
    (whole,) = Loader(samples, 4, transforms=steps).epoch(0)
    (part,) = Loader(samples, 4, transforms=steps, share=lambda _: share).epoch(0)
    for name, values in whole.items():
        np.testing.assert_array_equal(part[name], values[share])


@pytest.mark.parametrize("normalise", NORMALISATIONS)
def test_small_images_are_fitted_together_as_they_are_singly(tmp_path, monkeypatch, normalise):
    images, steps = grey(0, (4, 12, 20)), network(normalise=normalise).transforms(True)
    samples = write(tmp_path / "d", {"image": images, "label": images % 2}, progress=False)
    (together,) = Loader(samples, 4, transforms=steps).epoch(0)
    monkeypatch.setattr("longhaul.models.unet.network.VALUES_AT_ONCE", 0)
    (singly,) = Loader(samples, 4, transforms=steps).epoch(0)
    for name, values in singly.items():
        np.testing.assert_array_equal(together[name], values, strict=True)


def test_an_image_with_nan_gets_no_mask():
    with pytest.raises(LonghaulError, match="NaN"):
        network().eval().predict([np.full((8, 8), np.nan)])


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_sixteen_bits_are_normalised_as_eight(dtype):
    image = grey(0)[None]
    found = normalised((image.astype(np.uint16) * 257).astype(dtype), "zero_centered")
    np.testing.assert_allclose(found[:, 0], image / 127.5 - 1, atol=1e-6)


def test_white_is_class_one_only_where_that_is_certain():
    masks = np.array([[[0, 255]], [[1, 0]]], np.uint8)
    assert class_indices({"label": masks}, 2).tolist() == [[[0, 1]], [[1, 0]]]
    for mask, count in (([0, 255], 3), ([1, 255], 2), ([0, 2], 2), ([0, 0.5], 2), ([0, -1], 2)):
        with pytest.raises(LonghaulError, match=f"holds {mask[1]}, and with"):
            class_indices({"label": np.array([[mask]])}, count)


def test_scores_leave_out_the_background_and_a_class_that_is_nowhere():
    predicted, truth = np.array([[0, 1, 1, 1, 2, 0], [0, 0, 1, 1, 0, 2]], np.uint8)
    metrics = summary(pixel_counts(predicted, truth, 4), has_masks=True)
    assert [each["dice"] for each in metrics["classes"].values()] == [0.4, 0.8, 0, None]
    assert [metrics[n] for n in ("dice", "iou", "accuracy")] == pytest.approx([0.4, 1 / 3, 0.5])


@pytest.mark.parametrize(
    ("over", "complaint"),
    [
        ({"experiments.e.model": {"loss": "bce", "num_classes": 3}}, "bce tells only two apart"),
        ({"experiments.e.model.ignore_label": 0}, "which is also a class"),
        ({"experiments.e.model.image_shape": [8, 9]}, "8×9, which cannot be halved"),
        ({"datasets.d.fields.label": None}, "unet needs the field label"),
        ({"datasets.d.prepare": [{"crop": {"field": "image", "size": 8}}]}, "on both fields"),
        ({"datasets.d.fields.label.members": "*"}, "label takes the images too"),
        ({"datasets.d.fields.label.run_lengths": 0}, "label.run_lengths must be all, or"),
        ({"datasets.d.fields.label": {"members": "*", "run_lengths": 1}}, "members does not go"),
        ({"datasets.d.fields.label.channels": 1}, "only image takes it"),
        ({"datasets.d.files.all.md5": "0" * 32}, "a folder, which has no checksum"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_job(tmp_path, over, complaint):
    write_pairs(tmp_path / "data", [1])
    with pytest.raises(LonghaulError, match=complaint):
        folder_project(tmp_path).plan(over).infer("e")
