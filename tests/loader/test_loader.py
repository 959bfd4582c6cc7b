import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.hashing import hashed
from longhaul.loader import Loader, preload
from longhaul.loader.order import shuffled_order
from longhaul.loader.transforms import Brightness
from longhaul.shards import Dataset


class Watched(Dataset):
    """Records the samples read and the threads that read them, and can fail at one sample."""

    def __init__(self, folder, split=None, failing=None):
        super().__init__(folder, split)
        self.seen, self.threads, self.failing = [], set(), failing

    def read(self, indices, fields=None):
        for position in self.indices[indices].tolist():
            self.threads.add(threading.current_thread())
            if position == self.failing:
                raise LonghaulError("unreadable")
            self.seen.append(position)
        return super().read(indices, fields)

    def assert_its_thread_ends(self):
        (thread,) = self.threads
        thread.join(30)
        assert not thread.is_alive()


def ids(batches):
    return [sample for batch in batches for sample in batch["id"].tolist()]


def noisy(batch, draws):
    return batch | {"x": batch["x"] + draws.uniform("x")}


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@given(st.integers(0, 2000), st.integers(), st.integers(0, 1000))
def test_a_shuffle_sorts_the_samples_by_their_hashes(samples, seed, epoch):
    words = hashed(np.arange(samples, dtype=np.uint64), f"{seed},{epoch}")
    np.testing.assert_array_equal(
        shuffled_order(samples, seed, epoch), words.argsort(), strict=True
    )


@settings(max_examples=100)
@given(
    split=st.sampled_from([None, "odd", "none"]),
    batch_size=st.integers(1, 15),
    order=st.sampled_from([(False, None), (True, None), (True, 2), (True, 3), (True, 40)]),
    drop_last=st.booleans(),
    seed=st.integers(),
    epoch=st.integers(0, 1000),
    data=st.data(),
)
@pytest.mark.slow
def test_an_epoch_holds_each_sample_once_for_any_ranks_workers_and_resume_point(
    folder, split, batch_size, order, drop_last, seed, epoch, data
):
    options = {"shuffle": order[0], "shuffle_block": order[1], "drop_last": drop_last, "seed": seed}

    def on_ranks(dataset):
        ranks = data.draw(st.integers(1, min(batch_size, 5)))
        own = {"ranks": ranks, "transforms": [noisy]} | options
        workers = [data.draw(st.integers(0, 3)) for _ in range(ranks)]
        return [
            Loader(dataset, batch_size, rank=r, workers=n, **own) for r, n in enumerate(workers)
        ]

    dataset, watched = Dataset(folder, split), Watched(folder, split)
    whole = list(Loader(dataset, batch_size, transforms=[noisy], **options).epoch(epoch))
    dropped = len(dataset) % batch_size if drop_last else 0
    assert all(len(batch["id"]) == batch_size for batch in whole[:-1])
    assert len(ids(whole)) == len(set(ids(whole)) & set(dataset.indices)) == len(dataset) - dropped

    stop, before = data.draw(st.integers(0, max(len(whole) - 1, 0))), on_ranks(dataset)
    for loader in before:
        assert len(loader) == len(whole)
        loader.load_state_dict(loader.state_dict() | {"epoch": epoch})
    first = [joined(step) for step in zip(*(islice(each, stop) for each in before), strict=True)]
    (state,) = {json.dumps(loader.state_dict()) for loader in before}
    for loader in (after := on_ranks(watched)):
        loader.load_state_dict(json.loads(state))
    rest = [joined(step) for step in zip(*after, strict=True)]
    np.testing.assert_equal(first + rest, whole)
    assert sorted(watched.seen) == sorted(ids(rest))


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_any_start_method_and_worker_count_give_the_same_batches(folder, start_method):
    dataset, options = Dataset(folder), {"shuffle": True, "transforms": [Brightness(field="x")]}
    images = preload([{"x": np.full((2, 2), n)} for n in range(9)])
    for source, own, workers in [(dataset, {"transforms": []}, 2), (images, {}, 1)]:
        expected = list(Loader(source, 4, workers=0, **options | own).until(2))
        with Loader(
            source, 4, workers=workers, start_method=start_method, **options | own
        ) as loader:
            np.testing.assert_equal([*loader, *loader], expected)
    assert not multiprocessing.active_children()


class Random:
    """It draws from a global generator, and says which process read it."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.random.random(), os.getpid()


def test_worker_processes_stay_across_epochs_and_never_repeat_each_others_noise():
    def run(workers):
        with Loader(Random(), 1, workers=workers, start_method="fork") as loader:
            return np.array([*loader, *loader])[..., 0].T

    (noise, processes), (alone, _) = run(3), run(1)
    assert (len(set(noise)), list(noise)) == (16, list(alone))
    assert len(set(processes)) <= 3


def test_a_dead_worker_is_an_error_and_the_next_epoch_has_new_ones():
    with Loader(Random(), 1, start_method="fork", prefetch=0) as loader:
        os.kill(int(next(batches := iter(loader))[1][0]), signal.SIGKILL)
        with pytest.raises(LonghaulError, match="worker process of the loader has died"):
            list(batches)
        assert len(list(loader)) == 8


def test_workers_end_with_a_killed_parent():
    script = (
        "import os; from longhaul.loader import Loader\n"
        "for _ in Loader(range(9), 1, workers=2, start_method='fork'): os.kill(os.getpid(), 9)"
    )
    # The pipe ends only once the workers, which have it too, are gone.
    assert subprocess.run([sys.executable, "-c", script], stdout=-1, timeout=60).returncode == -9


def test_each_loop_is_a_new_epoch_even_after_a_break(folder):
    loader = Loader(Dataset(folder), 8, shuffle=True)
    epochs = [ids(loader.epoch(epoch)) for epoch in range(5)]
    assert ids(loader) == epochs[0]
    assert ids(islice(loader, 2)) == epochs[1][:16]
    assert ids(islice(loader, 4)) == epochs[2]
    assert (loader.state_dict()["epoch"], loader.state_dict()["step"]) == (3, 0)
    assert ids(loader.until(5)) == epochs[3] + epochs[4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed at 1"),
        ({"samples": 9}, "samples at 9"),
        ({"format_version": 2}, "newer"),
        ({"step": 4}, "an epoch has 4 steps"),
        ({"step": -1}, "step is -1"),
    ],
)
def test_a_state_of_another_order_is_refused(folder, change, message):
    loader = Loader(Dataset(folder), 8)
    with pytest.raises(LonghaulError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_shuffle_by_blocks_reads_long_runs_on_every_rank_and_mixes_each_batch(ranks):
    class Logged:
        def __len__(self):
            return 8 * 50 * 5

        def __getitem__(self, index):
            read.append(index)
            return index

    read, options = [], {"shuffle": True, "shuffle_block": 50, "ranks": ranks, "rank": ranks - 1}
    loader = Loader(Logged(), 8, **options)
    batches = np.array(list(loader))
    # One run may wrap around the dataset's end.
    assert np.count_nonzero(np.diff(read) != 1) <= len(read) / 50
    assert (np.abs(np.diff(batches, axis=0)) == 1).mean() < 0.1
    assert np.median(np.diff(np.sort(batches))) > 50
    assert (np.array(list(loader)) != batches).mean() > 0.9


def test_the_order_by_blocks_never_changes():
    batches = Loader(range(15), 2, shuffle=True, shuffle_block=3)
    order = [8, 12, 7, 13, 6, 14, 2, 3, 1, 4, 0, 5, 9, 10, 11]
    assert np.concatenate(list(batches)).tolist() == order


def test_a_subclass_with_its_own_index_is_read_through_it(folder):
    class Doubled(Dataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["id"]

    for dataset in (Doubled(folder), preload(Doubled(folder))):
        assert next(iter(Loader(dataset, 3))).tolist() == [0, 2, 4]


def test_any_indexable_dataset_gives_batches_nested_as_its_samples():
    samples = [({"x": np.full(2, n, "u1"), "name": f"n{n}"}, n / 2) for n in range(3)]
    named, halves = next(iter(Loader(samples, 2)))
    assert (named["x"].dtype, named["x"].tolist()) == ("u1", [[0, 0], [1, 1]])
    assert (named["name"].tolist(), halves.tolist()) == (["n0", "n1"], [0, 0.5])
    assert list(Loader(samples, 2, ranks=2))[-1][0]["x"].shape == (0, 2)


def test_stacking_rounds_no_number():
    for numbers in ([1, 2**64 - 1], [-1, np.uint64(2**53 + 1)], [1, 0.5]):
        assert next(iter(Loader(numbers, 2))).tolist() == numbers
    for numbers in ([0.5, 2**53 + 1], [-1, 2**63]):
        with pytest.raises(LonghaulError, match=f"Samples 0 and 1 .* holds {numbers[1]}"):
            list(Loader(numbers, 2))


def test_columns_are_no_dataset_and_a_transform_must_give_a_batch():
    with pytest.raises(LonghaulError, match="columns first"):
        Loader({"x": [1, 2]}, 1)
    with pytest.raises(LonghaulError, match="<lambda> gave None"):
        list(Loader([1], 1, transforms=[lambda batch, draws: None]))


@pytest.mark.parametrize("odd", [{"x": np.ones(3)}, {"y": np.ones(2)}, {"x": "text"}])
def test_samples_that_cannot_share_a_batch_are_named(odd):
    with pytest.raises(LonghaulError, match="Samples 0 and 2 cannot share a batch"):
        list(Loader([{"x": np.ones(2)}] * 2 + [odd, {"x": np.ones(2)}], 4))


def test_without_shuffling_the_order_is_the_splits_own(folder):
    batches = list(Loader(Dataset(folder, "odd"), 4, fields=["id"]).epoch(5))
    assert ids(batches) == list(range(29, 0, -2))
    assert list(batches[0]) == ["id"]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("seed", "epoch", "order"),
    [
        (0, 0, [3, 4, 9, 2, 1, 7, 6, 0, 8, 5]),
        (0, 1, [8, 4, 0, 2, 3, 7, 6, 1, 5, 9]),
        (1, 0, [9, 6, 8, 5, 7, 2, 4, 0, 1, 3]),
    ],
)
def test_the_shuffled_order_never_changes(folder, batch_size, seed, epoch, order):
    loader = Loader(Dataset(folder, "ten"), batch_size, shuffle=True, seed=np.int64(seed))
    assert ids(loader.epoch(epoch)) == order


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_arrives_at_its_own_step(folder, prefetch):
    batches = Loader(Watched(folder, failing=9), 4, prefetch=prefetch).epoch()
    assert ids([next(batches), next(batches)]) == list(range(8))
    with pytest.raises(LonghaulError, match="unreadable"):
        next(batches)


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_an_abandoned_epoch_ends_its_thread_and_reads_no_further(folder, ending):
    dataset = Watched(folder)
    batches = Loader(dataset, 1, prefetch=2).epoch()
    next(batches)
    if ending == "closed":
        batches.close()
    else:
        del batches
    dataset.assert_its_thread_ends()
    assert len(dataset.seen) <= 3


def test_a_failed_epoch_ends_its_thread(folder):
    dataset = Watched(folder, failing=3)
    with pytest.raises(LonghaulError):
        list(Loader(dataset, 1).epoch())
    dataset.assert_its_thread_ends()


def test_without_prefetching_there_is_no_thread(folder):
    dataset = Watched(folder)
    list(Loader(dataset, 8, prefetch=0).epoch())
    assert dataset.threads == {threading.current_thread()}


def test_a_script_needs_no_torch_and_may_exit_in_mid_epoch(folder):
    script = (
        "import sys; from longhaul.loader import Loader; from longhaul.shards import Dataset\n"
        "batches = Loader(Dataset(sys.argv[1]), 5, shuffle=True).epoch(); next(batches)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"prefetch": -1}, "prefetch"),
        ({"fields": ["y"]}, "'y'"),
        ({"batch_size": 2.5}, "whole number"),
        ({"rank": 2, "ranks": 2}, "from 0"),
        ({"ranks": 5}, "all ranks together"),
        ({"shuffle_block": 2}, "needs shuffle"),
        ({"batch_size": 31, "drop_last": True}, "leaves nothing"),
        ({"start_method": "thread"}, "fork"),
        ({"transforms": noisy}, "a list"),
        ({"transforms": [Brightness]}, "a list"),
        ({"transforms": [lambda batch: batch]}, "and its draws"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(folder, options, message):
    with pytest.raises(LonghaulError, match=message):
        Loader(Dataset(folder), **{"batch_size": 4} | options)


@pytest.mark.parametrize("step", [-1, 4])
def test_a_step_outside_the_epoch_is_refused_at_once(folder, step):
    with pytest.raises(LonghaulError, match="an epoch has 3 steps"):
        Loader(Dataset(folder), 10).epoch(0, step)


def test_weighted_epochs_follow_the_weights_and_depend_on_seed_and_epoch_alone(folder):
    weights = np.arange(30) % 3  # The first sample has none, and so does every third.

    def drawn(epoch, start=0, **options):
        loader = Loader(Dataset(folder), 6, shuffle=True, weights=weights, workers=0, **options)
        return [batch["id"] for batch in loader.epoch(epoch, start)]

    counts = np.bincount(np.ravel([drawn(epoch) for epoch in range(100)]) % 3)
    assert counts[0] == 0
    assert counts[2] / counts[1] == pytest.approx(2, rel=0.15)
    shares = [drawn(4, 2, rank=rank, ranks=2) for rank in range(2)]
    np.testing.assert_array_equal(np.hstack(shares), drawn(4)[2:])
    assert not np.array_equal(drawn(4), drawn(5))
    assert not np.array_equal(drawn(4), drawn(4, seed=1))
    state = Loader(Dataset(folder), 6, shuffle=True, weights=weights).state_dict()
    with pytest.raises(LonghaulError, match="saved with weights"):
        Loader(Dataset(folder), 6, shuffle=True).load_state_dict(state)


@pytest.mark.parametrize("weights", [[1] * 29, [0] * 30, [-1, 2] * 15, [np.nan] * 30, ["a"] * 30])
def test_weights_that_are_no_distribution_are_refused(folder, weights):
    with pytest.raises(LonghaulError, match=r"^weights"):
        Loader(Dataset(folder), 6, shuffle=True, weights=weights)
