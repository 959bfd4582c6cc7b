import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from longhaul import cgroups
from longhaul.errors import LonghaulError
from longhaul.loader import Loader, preload, preloading
from longhaul.loader.fingerprint import digest
from longhaul.loader.pytree import tree_leaves, tree_map
from longhaul.loader.transforms import Pad
from longhaul.shards import Dataset
from tests.processes import children

Pair = namedtuple("Pair", "first second")

arrays = hnp.arrays(
    hnp.scalar_dtypes().filter(lambda dtype: dtype.kind in "biufc"),
    hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2),
)
samples = st.recursive(
    arrays
    | st.integers()
    | st.booleans()
    | st.text(max_size=2)
    | st.sampled_from([None, Fraction(1, 3), np.float16(2), 0.5])
    | st.sampled_from([torch.ones(2), torch.eye(2).T[0], torch.ones(1, dtype=torch.bfloat16)]),
    lambda parts: (
        st.lists(parts, max_size=2)
        | st.builds(Pair, parts, parts)
        | st.dictionaries(st.sampled_from("ab"), parts)
    ),
    max_leaves=4,
)

# A rank: it reports the file that it maps, and waits. Each reading of a sample leaves a line.
RANK = """
import os, sys, numpy as np
from longhaul.loader import Loader, preload

class Logged:
    def __init__(self):
        self.change, self.names, self.log = lambda x: x + 1, {"a", "b", "c"}, open(sys.argv[1], "a")
    def __len__(self):
        return 100
    def __getitem__(self, index):
        print(index, file=self.log, flush=True)
        if index == 50 and "HANG" in os.environ:
            print("filling", flush=True)
            input()
        return self.change(np.full(1000, index))

loader = Loader(preload(Logged()), 10, workers=1, start_method="fork")
total = sum(batch.sum() for batch in loader)
files = [line.split()[4] for line in open("/proc/self/maps") if "/dev/shm/#" in line]
print(total, *files, flush=True)
input()
"""


def described(nest):
    def leaf(value):
        if torch.is_tensor(value):
            return f"{value.dtype} {value.tolist()}"
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.shape} {value.tobytes()}"
        return f"{type(value)} {value}"

    return type(nest), tree_map(leaf, nest)


def files_mapped(process=None):
    lines = Path(f"/proc/{process or os.getpid()}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/dev/shm/#" in line}


@pytest.fixture
def rank(tmp_path):
    started = []

    def start(**env):
        command = [sys.executable, "-c", RANK, tmp_path / "log"]
        env |= {"MASTER_PORT": str(tmp_path), "PYTHONHASHSEED": str(len(started))}
        started.append(
            subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | env)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@settings(max_examples=15)
@given(usual=samples, odd=st.dictionaries(st.integers(0, 19), samples), workers=st.integers(1, 2))
def test_whatever_a_dataset_gives_comes_back_the_same(usual, odd, workers):
    dataset = [odd.get(index, usual) for index in range(20)]
    loaded = preload(dataset, workers=workers)
    assert list(map(described, loaded)) == list(map(described, dataset))


@pytest.mark.parametrize("extra", [1.5, "text"])
def test_batches_are_those_of_the_dataset_itself(extra):
    dataset = [{"x": torch.full((2,), n), "more": (n, extra)} for n in range(7)]
    for options in ({}, {"fields": ["x"]}, {"ranks": 3}, {"shuffle": True, "shuffle_block": 2}):
        batches = [list(Loader(each, 3, **options)) for each in (preload(dataset), dataset)]
        np.testing.assert_equal(*batches)


def test_shards_of_every_kind_of_field_give_the_same_batches_and_samples(graphs, folder):
    options = {"shuffle": True, "ranks": 3, "transforms": [Pad("nodes"), Pad("bonds")]}
    loaded = preload(graphs)
    np.testing.assert_equal(*(list(Loader(each, 3, **options)) for each in (loaded, graphs)))
    assert described(loaded[-2]) == described(graphs[5])
    odd = preload(Dataset(folder, "odd"), fields=["id"])
    np.testing.assert_equal(odd.read([1, 0]), {"id": [27, 29]})


def test_changing_a_sample_or_a_batch_changes_nothing_for_others():
    loaded = preload([(np.zeros(2), torch.zeros(2))] * 2)
    for values in tree_leaves([loaded[0], loaded.read([0, 1])]):
        values += 1
    assert not np.any(loaded.read(slice(None)))


def test_a_slice_of_a_tensor_is_kept_without_the_rest_of_it():
    whole = torch.zeros(10**6)
    loaded = preload([whole[:n] for n in range(9)])
    assert loaded[5].untyped_storage().nbytes() == 20


def test_ranks_and_their_workers_map_one_file_that_was_filled_once(rank, tmp_path):
    ranks = [rank(), rank()]
    ((total, file),) = {tuple(each.stdout.readline().split()) for each in ranks}
    assert int(total) == 1000 * 5050
    assert (tmp_path / "log").read_text().split().count("50") == 1
    workers = [child for each in ranks for child in children(each.pid)]
    assert [files_mapped(worker) for worker in workers] == [{file}] * 2


def test_a_rank_takes_over_from_a_killed_one_and_no_file_is_ever_left(rank):
    first = rank(HANG="1")
    assert first.stdout.readline() == "filling\n"
    second = rank()
    held = [os.stat(path) for path in Path(f"/proc/{first.pid}/fd").iterdir()]
    in_memory = [each for each in held if each.st_dev == os.stat("/dev/shm").st_dev]
    assert [each.st_nlink for each in in_memory] == [0]
    first.kill()
    assert second.stdout.readline().startswith("5050000 ")


def test_a_spawned_process_maps_the_same_file_and_a_pickle_holds_no_sample():
    before = files_mapped()
    loaded = preload([np.full(10**5, 7)] * 3)
    (file,) = files_mapped() - before
    with Loader(loaded, 3, start_method="spawn") as loader:
        assert (next(iter(loader)) == 7).all()
        assert [files_mapped(each.pid) for each in multiprocessing.active_children()] == [{file}]
    pickled = pickle.dumps(loaded)
    assert len(pickled) < 1000
    assert pickle.loads(pickled)[2][0] == 7


def test_the_memory_goes_with_the_last_reference():
    before, threads = files_mapped(), set(threading.enumerate())
    pickled = pickle.dumps(loaded := preload([np.ones(5)] * 11))
    (server,) = [t for t in set(threading.enumerate()) - threads if t.name == "longhaul-share"]
    del loaded
    gc.collect()
    server.join(30)
    assert not server.is_alive()
    assert files_mapped() <= before
    with pytest.raises(LonghaulError, match="Call preload on each node"):
        pickle.loads(pickled)


def test_datasets_that_differ_in_one_unseen_sample_share_nothing_unless_given_one_key():
    first, second = torch.zeros(100), torch.zeros(100)
    second[50] = 1
    kept = [preload(first), preload(second), preload(first, key="k"), preload(second, key="k")]
    assert [int(each[50]) for each in kept] == [0, 1, 0, 0]


def test_likeness_sees_into_functions_and_past_what_cannot_be_pickled():
    def dataset(scale):
        def scaled(x):
            return scaled(x) * scale

        return SimpleNamespace(change=scaled, lock=threading.Lock(), values=torch.ones(3), np=np)

    assert digest(dataset(2)) == digest(dataset(2)) != digest(dataset(3))


def test_an_error_reaches_every_caller_and_a_later_call_starts_over():
    class Flaky(list):
        def __getitem__(self, index):
            if index == 50 and os.environ.get("FLAKY"):
                raise LonghaulError("unreadable")
            return index

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as callers:
        patch.setenv("FLAKY", "1")
        calls = [callers.submit(preload, Flaky(range(100))) for _ in range(2)]
        assert [str(call.exception()) for call in calls] == ["unreadable"] * 2
    assert list(preload(Flaky(range(100)))) == list(range(100))


def test_arrays_of_one_name_in_two_hdf5_files_are_not_alike(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as first, h5py.File(tmp_path / "b.h5", "w") as second:
        first["masks"], second["masks"] = np.zeros(100), np.arange(100) == 50
        assert digest(first["masks"]) != digest(second["masks"])


def test_datasets_that_only_look_alike_share_nothing():
    class Hidden:
        def __init__(self, odd):
            self.values = memoryview(bytes(n == odd for n in range(100)))

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return self.values[index]

    assert [each[50] for each in [preload(Hidden(50)), preload(Hidden(51))]] == [1, 0]


def test_random_samples_are_refused_or_else_each_call_draws_its_own():
    class Random(list):
        def __getitem__(self, index):
            return np.random.random(2)

    with pytest.raises(LonghaulError, match="augment them afterwards"):
        preload(Random([0]))
    train, val = (preload(Random([0]), allow_random=True) for _ in range(2))
    assert (train[0] != val[0]).all()


class Huge:
    def __init__(self, samples):
        self.samples, self.read = samples, 0

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        self.read += 1
        return np.zeros(10**6, "u1")


def test_what_no_node_holds_is_refused_before_it_is_read():
    with pytest.raises(LonghaulError, match=r"about 1,000,016.0 GB, but this node's memory has"):
        preload(dataset := Huge(10**9))
    assert dataset.read < 10


def test_a_small_dev_shm_is_refused_at_once_or_when_ragged_samples_outgrow_it(monkeypatch):
    usage = SimpleNamespace(total=64e6, free=1e6)
    monkeypatch.setattr(preloading.shutil, "disk_usage", lambda _: usage)
    for dataset in (Huge(100), [np.ones(1 + 10**6 * (n == 50)) for n in range(100)]):
        with pytest.raises(LonghaulError, match=r"/dev/shm has room for 1.0 MB.*--shm-size"):
            preload(dataset)


@pytest.mark.parametrize(
    ("own", "root", "limit", "use", "prefix", "none"),
    [
        ("0::/job/step", "", "max", "current", "", "max"),
        ("4:memory:/job/step\n0::/", "memory", "limit_in_bytes", "usage_in_bytes", "total_", 2**62),
    ],
)
def test_a_cgroups_limit_counts_at_any_level_and_its_page_cache_does_not(
    tmp_path, monkeypatch, own, root, limit, use, prefix, none
):
    (tmp_path / "own").write_text(own)
    for level, most in (("job", 50 * 10**6), ("job/step", none)):
        (group := tmp_path / root / level).mkdir(parents=True)
        (group / f"memory.{limit}").write_text(f"{most}\n")
        (group / f"memory.{use}").write_text("45000000\n")
        (group / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file 15000000\n")
    monkeypatch.setattr(cgroups, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    assert len(preload(Huge(17))) == 17
    with pytest.raises(LonghaulError, match=r"job or container has room for 18.0 MB.*mem_mb"):
        preload(Huge(19))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [([], "no samples"), (iter([1]), "a length and an index"), ([lambda: 0], "keep sample 0")],
)
def test_what_cannot_be_preloaded_is_refused(dataset, message):
    with pytest.raises(LonghaulError, match=message):
        preload(dataset)
