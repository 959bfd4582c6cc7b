import numpy as np
import pytest

from longhaul.models.custom.scoring import (
    Correlation,
    comparable,
    ragged_errors,
    sample_errors,
    summary,
)


def correlation(found, truth, batch=3, counted=None):
    total = Correlation()
    for start in range(0, len(truth), batch):
        rows = slice(start, start + batch)
        total.update(found[rows], truth[rows], None if counted is None else counted[rows])
    return total.compute()


@pytest.mark.parametrize("shape", [(), (1,), (4,), (4, 1), (6, 5), (3, 6, 5)], ids=str)
@pytest.mark.parametrize("kind", [float, complex])
def test_knowing_only_the_mean_target_does_not_correlate(shape, kind):
    draw = np.random.default_rng(0)
    pattern = 100 * draw.normal(size=shape).astype(kind)
    found, truth = pattern + draw.normal(size=(2, 500, *shape))
    assert abs(correlation(found, truth)) < 0.15
    assert correlation(2 * truth + 1e6, truth) == pytest.approx(1)


def test_a_vector_scores_the_mean_of_its_components_whatever_their_scales():
    draw = np.random.default_rng(1)
    truth = draw.normal(size=(20, 3)) * [1e3, 1, 0] + 1e6
    found = truth + draw.normal(size=truth.shape) * [1, 5, 1]
    expected = np.mean([np.corrcoef(found[:, n], truth[:, n])[0, 1] for n in (0, 1)])
    assert correlation(found, truth) == pytest.approx(expected)
    assert summary(sample_errors(found, truth, False), False) == pytest.approx(
        {"mse": np.mean((found - truth) ** 2), "mae": np.abs(found - truth).mean()}
    )


def test_an_image_pools_the_pixels_that_count():
    draw = np.random.default_rng(2)
    found, noise = draw.normal(size=(2, 9, 4, 5))
    truth, counted = found + noise, np.broadcast_to(np.arange(5) < 3, found.shape)
    x, y = ((each - each.mean(0))[counted] for each in (found, truth))
    assert correlation(found, truth, counted=counted) == pytest.approx(np.corrcoef(x, y)[0, 1])
    assert correlation(found[:1], truth[:1]) is None


@pytest.mark.parametrize("ignored", [-100, -1, 3, 255])
def test_accuracy_leaves_out_labels_that_are_no_class(ignored):
    draw = np.random.default_rng(3)
    logits, labels = draw.normal(size=(9, 3, 5)), draw.integers(3, size=(9, 5))
    labels[0], labels[4, :3] = ignored, ignored
    expected = (logits.argmax(1) == labels)[labels != ignored].mean()
    compared = comparable(logits, labels, "loss.py:masked")
    for errors in (sample_errors(*compared), ragged_errors(*compared, np.array([1, 0, 6, 2]))):
        assert summary(errors, True) == pytest.approx({"accuracy": expected})
