import time
from itertools import count

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.preemption import Paused
from longhaul.shards import Dataset, write_manifest
from longhaul.training import loop
from tests.training.toys import (
    STEPS,
    TRAIN,
    VAL,
    Allocation,
    Jittered,
    Plain,
    build,
    fit,
    write_data,
)


class KilledError(Exception):
    pass


def killer(allowed):
    calls = count()

    def guard():
        if next(calls) == allowed:
            raise KilledError

    return guard


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
    st.sampled_from(["cyclic", "one_cycle", "step", "plateau"]),
    st.sampled_from([None, 2, 4]),
)
def test_a_training_killed_anywhere_resumes_to_the_same_bits(data, apart, kills, schedule, micro):
    chosen, folder = {"schedule": schedule, "decay_epochs": 1, "micro_batch_size": micro}, apart()
    for allowed in kills:
        with pytest.raises(KilledError):
            fit(data, folder, guard=killer(allowed), checkpoint_every_s=0, **chosen)
    assert fit(data, folder, **chosen) == fit(data, apart(), **chosen)


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
def test_allocations_of_one_step_each_advance_and_repeat_nothing(data, folder, apart, precision):
    chosen = {"precision": precision, "epochs": 2, "weight_decay": 0.1}
    seen, calibrations = [], 0
    for done in range(2 * STEPS - 1):
        with pytest.raises(Paused):
            fit(data, folder, model := build(), preemption := Allocation(1), **chosen)
        assert (preemption.reported[0], preemption.reported[-1]) == (done, done + 1)
        seen, calibrations = seen + model.seen[True], calibrations + model.calibrations
    assert (sorted(seen), calibrations) == (sorted(2 * [*range(TRAIN)]), 1)
    assert fit(data, folder, preemption=Allocation(1), **chosen) == fit(data, apart(), **chosen)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_computes_in_half_and_learns(data, apart, precision, dtype):
    # The scaler skips fp16's first steps, whose gradients overflow at its first scale.
    chosen = {"precision": precision, "epochs": 16, "schedule": "constant"}
    history = fit(data, apart(), model := build(Plain), **chosen)["history"]
    assert model.output.dtype == dtype
    assert history[-1]["train_loss"] < history[0]["train_loss"] / 100


def test_augmentation_is_new_in_each_epoch_and_the_same_after_a_stop(data, apart):
    whole, first, rest, folder = build(Jittered), build(Jittered), build(Jittered), apart()
    with pytest.raises(Paused):
        fit(data, folder, first, Allocation(STEPS + 2), epochs=2)
    assert fit(data, folder, rest, epochs=2) == fit(data, apart(), whole, epochs=2)
    assert first.seen[True] + rest.seen[True] == whole.seen[True]
    assert len(set(whole.seen[True])) == 2 * TRAIN
    assert whole.seen[False] == 2 * [*range(TRAIN, TRAIN + VAL)]


def test_where_the_samples_lie_changes_no_bit(data, apart, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_DISK", str(tmp_path))
    expected, folder, fast = fit(data, apart()), apart(), {"node_copy": "$NODE_DISK/scratch"}
    # A stop is heard while the samples are copied or preloaded, too.
    for chosen in (fast, {"preload": True}):
        with pytest.raises(Paused):
            fit(data, folder, preemption=Allocation(0), **chosen)
    assert not list(tmp_path.glob("scratch/**/*.h5"))
    with pytest.raises(Paused):
        fit(data, folder, preemption=Allocation(9), **fast)
    assert len(list(tmp_path.glob("scratch/**/*.h5"))) == 1
    assert fit(data, folder, preload=True) == expected
    with pytest.raises(LonghaulError, match=r"toy.train.node_copy: \$NO_DISK has a variable"):
        fit(data, apart(), node_copy="$NO_DISK")


def test_a_shuffle_by_blocks_resumes_within_a_block_to_the_same_bits(data, folder, apart):
    with pytest.raises(Paused):
        fit(data, folder, preemption=Allocation(STEPS + 1), shuffle_block=3)
    resumed = fit(data, folder, shuffle_block=3)
    assert resumed == fit(data, apart(), shuffle_block=3) != fit(data, apart())


def test_an_allocation_knows_how_long_a_step_takes_before_its_first(data, folder):
    class Slow(Plain):
        def loss(self, batch):
            time.sleep(0.3)
            return super().loss(batch)

    with pytest.raises(Paused):
        fit(data, folder, build(Slow), Allocation(1))
    saved = (folder / "work" / "checkpoint.pt").stat().st_ino
    with pytest.raises(Paused):
        fit(data, folder, build(Slow), preemption := Allocation(0))
    assert preemption.needed_s[0] > 0.3
    assert (preemption.reported, (folder / "work" / "checkpoint.pt").stat().st_ino) == ([1], saved)


@pytest.mark.parametrize("micro", [None, 4])
def test_the_steps_are_those_of_a_plain_loop_with_adamw(data, folder, micro):
    ours = fit(
        data,
        folder,
        build(Plain),
        schedule="step",
        decay_epochs=3,
        weight_decay=0.3,
        micro_batch_size=micro,
    )
    model = build(Plain)
    optimiser = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 3, 0.5)
    for epoch in range(4):
        for batch in Loader(Dataset(data, "train"), 6, shuffle=True).epoch(epoch):
            optimiser.zero_grad()
            model.loss({name: torch.from_numpy(each) for name, each in batch.items()}).backward()
            optimiser.step()
        schedule.step()
    last = {name: torch.tensor(values) for name, values in ours["last"].items()}
    torch.testing.assert_close(last, dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def test_running_statistics_move_once_a_step_by_the_mean_of_the_micro_batches(data, folder):
    x = torch.from_numpy(Dataset(data, "train").read(slice(None))["x"])
    mean = build().layers[:2](x[:, None]).mean((0, 2))
    last = fit(data, folder, epochs=1, batch_size=TRAIN, micro_batch_size=7)["last"]
    assert last["layers.2.0.running_mean"] == pytest.approx((0.1 * mean).tolist(), abs=1e-7)
    assert last["layers.2.0.num_batches_tracked"] == 1


def test_the_best_weights_are_kept_and_patience_ends_the_run(data, folder, apart):
    run = fit(data, folder, epochs=50, patience=2)
    assert run["best_epoch"] == min(run["history"], key=lambda row: row["val_loss"])["epoch"]
    assert len(run["history"]) == run["best_epoch"] + 2
    assert run["best"] == fit(data, apart(), epochs=run["best_epoch"])["last"] != run["last"]


def test_a_plateau_slows_the_steps_that_follow_it(data, apart):
    constant = fit(data, apart(), schedule="constant")
    cut = fit(data, apart(), schedule="plateau", decay_epochs=1)
    same = constant["best_epoch"] + 1
    assert cut["history"][:same] == constant["history"][:same]
    assert cut["history"][same]["train_loss"] > constant["history"][same]["train_loss"]


@pytest.mark.parametrize("chosen", [{"patience": 1}, {"schedule": "plateau"}])
def test_what_follows_the_validation_loss_is_refused_without_one(tmp_path, folder, chosen):
    shards = Dataset(write_data(tmp_path)).shards
    write_manifest(tmp_path, shards, splits={"train": [0, 1], "val": []})
    with pytest.raises(LonghaulError, match=r"toy\.train\..* Raise its split\.val"):
        fit(tmp_path, folder, **chosen)


class Diverging(Plain):
    """At its third step. The root of 0 is finite, and its gradient is not."""

    def loss(self, batch):
        loss = super().loss(batch)
        return loss + (0 * loss - self.offset).sqrt() if len(self.seen[True]) == 18 else loss


@pytest.mark.parametrize(
    ("offset", "what"), [(1, "the loss became nan"), (0, "the weights ceased")]
)
def test_a_state_that_is_not_finite_never_replaces_a_checkpoint(data, folder, apart, offset, what):
    model = build(Diverging)
    model.offset = offset
    with pytest.raises(LonghaulError, match=rf"experiments\.toy: {what}.* Lower train\.lr"):
        fit(data, folder, model, checkpoint_every_s=0)
    assert fit(data, folder, build(Plain), preemption := Allocation()) == fit(
        data, apart(), build(Plain)
    )
    assert preemption.reported[0] == 2


def test_a_loss_that_is_not_finite_is_reported_before_the_epoch_ends(data, folder, monkeypatch):
    monkeypatch.setattr(loop, "CHECK_EVERY_S", 0)
    model = build(Diverging)
    model.offset = 1
    with pytest.raises(LonghaulError, match="the loss became nan in epoch 1"):
        fit(data, folder, model)
    assert len(model.seen[True]) == 18
