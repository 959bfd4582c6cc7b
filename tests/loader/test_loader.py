import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.shards import Dataset, write_manifest, write_shard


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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    shards = [
        write_shard(folder / f"{part[0]}.h5", [{"id": part, "x": part / 2}], 10, compression=codec)
        for part, codec in zip(np.arange(30).reshape(3, 10), [None, "gzip", "lzf"], strict=True)
    ]
    splits = {"ten": np.arange(10), "odd": np.arange(29, 0, -2), "none": np.arange(0)}
    write_manifest(folder, shards, splits=splits)
    return folder


def ids(batches):
    return [sample for batch in batches for sample in batch["id"].tolist()]


@given(
    split=st.sampled_from([None, "odd", "none"]),
    batch_size=st.integers(1, 32),
    options=st.fixed_dictionaries(
        {
            "shuffle": st.booleans(),
            "drop_last": st.booleans(),
            "seed": st.integers(),
            "prefetch": st.integers(0, 3),
        }
    ),
    epoch=st.integers(0, 1000),
    data=st.data(),
)
def test_an_epoch_holds_each_sample_once_from_any_resume_point(
    folder, split, batch_size, options, epoch, data
):
    loader = Loader(Dataset(folder, split), batch_size, **options)
    whole = list(loader.epoch(epoch))
    step = data.draw(st.integers(0, len(loader)))
    dataset = Watched(folder, split)
    rest = list(Loader(dataset, batch_size, **options).epoch(epoch, step))

    dropped = len(dataset) % batch_size if options["drop_last"] else 0
    assert len(whole) == len(loader)
    assert all(len(batch["id"]) == batch_size for batch in whole[:-1])
    assert len(ids(whole)) == len(set(ids(whole)) & set(dataset.indices)) == len(dataset) - dropped
    np.testing.assert_equal(rest, whole[step:])
    assert dataset.seen == ids(rest)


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
    [({"batch_size": 0}, "batch_size"), ({"prefetch": -1}, "prefetch"), ({"fields": ["y"]}, "'y'")],
)
def test_a_wrong_setting_is_refused_at_once(folder, options, message):
    with pytest.raises(LonghaulError, match=message):
        Loader(Dataset(folder), **{"batch_size": 4} | options)


@pytest.mark.parametrize("step", [-1, 4])
def test_a_step_outside_the_epoch_is_refused_at_once(folder, step):
    with pytest.raises(LonghaulError, match="an epoch has 3 steps"):
        Loader(Dataset(folder), 10).epoch(0, step)
