"""Weighted sampling in a training."""

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.preemption import Paused
from longhaul.shards import write
from longhaul.training.sampling import sampling_weights
from longhaul.training.settings import TrainSettings
from tests.training.toys import TRAIN, VAL, Allocation, Plain, build, fit


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    columns = {"kind": [0, 0, 0, 7], "name": list("abba"), "weight": [0.0, 1, 3, 2]}
    columns |= {"pair": np.ones((4, 2)), "negative": [1, -1, 1, 1]}
    arrays = {name: np.array(values) for name, values in columns.items()}
    return write(tmp_path_factory.mktemp("sampling") / "d", arrays, progress=False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"balance_by": "kind"}, [1 / 3, 1 / 3, 1 / 3, 1]),
        ({"balance_by": "name"}, [0.5] * 4),
        ({"balance_by": "kind", "sample_weights": "weight"}, [0, 0.25, 0.75, 1]),
    ],
)
def test_each_class_gets_the_same_total_weight(samples, settings, expected):
    assert sampling_weights(samples, TrainSettings(**settings), "train") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_weights": "w"}, "is w, and the fields are"),
        ({"sample_weights": "pair"}, "one real number for each sample"),
        ({"sample_weights": "negative"}, "not negative"),
        ({"balance_by": "weight"}, "one integer or text for each sample"),
    ],
)
def test_a_field_that_gives_no_weights_gets_a_clear_error(samples, settings, message):
    with pytest.raises(LonghaulError, match=rf"^train\.{min(settings)}.*{message}"):
        sampling_weights(samples, TrainSettings(**settings), "train")


def test_only_training_is_weighted_and_it_resumes_to_the_bit(data, apart):
    model, folder = build(Plain), apart()
    unbroken = fit(data, apart(), model, sample_weights="id")
    drawn = np.array(model.seen[True])
    assert (len(drawn), 0 in drawn) == (4 * TRAIN, False)
    assert (drawn >= TRAIN / 2).mean() == pytest.approx(0.75, abs=0.1)
    assert model.seen[False] == 4 * list(range(TRAIN, TRAIN + VAL))
    with pytest.raises(Paused):
        fit(data, folder, build(Plain), Allocation(9), sample_weights="id")
    assert fit(data, folder, build(Plain), sample_weights="id") == unbroken
