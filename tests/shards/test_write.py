import logging
import multiprocessing
import os
import random
import subprocess
import sys

import h5py
import numpy as np
import pandas
import pytest
import torch
from scipy import sparse

from longhaul import progress
from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, Field, write


class Numbered:
    def __init__(self, count, fault=None):
        self.count, self.fault, self.reader = count, fault, None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        # Stands for a file that is opened on first use, and must not cross a fork.
        self.reader = self.reader or os.getpid()
        assert self.reader == os.getpid()
        if self.fault and index == self.count - 1:
            self.fault()
        return {"id": index, "x": np.full(index % 5, index, "f4"), "name": f"n{index}"}


def ids(dataset):
    return dataset.read(slice(None))["id"].tolist()


@pytest.mark.parametrize("cut", [{"shards": 7}, {"shard_bytes": 1000}])
def test_any_number_of_processes_writes_the_same_shards(tmp_path, cut):
    found = [write(tmp_path / str(n), Numbered(100), processes=n, **cut) for n in (1, 2, 3)]
    assert len({tuple(shard.sha256 for shard in dataset.shards) for dataset in found}) == 1
    assert len(found[0].shards) > 3
    assert ids(found[2]) == list(range(100))


class Noise:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.random.random(), torch.rand((), dtype=float), random.random()


def test_processes_never_repeat_each_others_noise_nor_an_earlier_writes(tmp_path):
    for _ in range(2):
        dataset = write(tmp_path, Noise(), mode="append", processes=3)
    assert [len(set(values)) for values in dataset.read(slice(None)).values()] == [12] * 3


def test_a_batch_of_any_kinds_can_be_written_again(tmp_path):
    samples = [Numbered(9)[n] | {"s": sparse.eye_array(n + 1)} for n in range(9)]
    copy = write(tmp_path / "b", write(tmp_path / "a", samples).read([7, 1]))
    assert (copy[0]["name"], copy[0]["x"].tolist(), copy[0]["s"].nnz) == ("n7", [7, 7], 8)
    assert (copy[1]["name"], copy[1]["x"].tolist(), copy[1]["s"].shape) == ("n1", [1], (2, 2))


def test_spawned_processes_write_too(tmp_path, monkeypatch):
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda: spawn)
    assert ids(write(tmp_path, {"id": range(9)}, processes=2)) == list(range(9))


def test_shards_are_even_and_named_by_the_prefix(tmp_path):
    dataset = write(tmp_path, Numbered(10), shards=4, prefix="run 7")
    assert [shard.samples for shard in dataset.shards] == [2, 3, 2, 3]
    assert {*tmp_path.iterdir()} == {*tmp_path.glob("run 7-*.h5"), tmp_path / "manifest.json"}
    assert len(write(tmp_path / "few", Numbered(2), shards=9).shards) == 2


@pytest.mark.parametrize("processes", [1, 3])
def test_an_iterator_is_cut_by_size_and_may_reuse_its_buffers(tmp_path, processes):
    def samples():
        buffer = np.zeros(10, np.int64)
        for index in range(100):
            buffer[:] = index
            yield {"id": buffer[0, ...], "x": buffer[: 1 + index % 2], "y": buffer}

    dataset = write(tmp_path, samples(), shard_bytes=30 * (8 + 12 + 16 + 80), processes=processes)
    assert [shard.samples for shard in dataset.shards] == [30, 30, 30, 10]
    batch = dataset.read(slice(None))
    assert ids(dataset) == [x[-1] for x in batch["x"]] == list(batch["y"][:, 9]) == [*range(100)]


def test_torchs_datasets_are_sources(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            return ((torch.tensor(n),) for n in range(5))

    for number, source in enumerate([torch.utils.data.TensorDataset(torch.arange(5)), Stream()]):
        assert ids(write(tmp_path / str(number), source, fields=["id"], processes=2)) == [*range(5)]


def test_whole_columns_are_a_source(tmp_path):
    matrix = sparse.random_array((3000, 40), density=0.1, format="coo", random_state=0)
    dataset = write(tmp_path, {"x": matrix, "id": np.arange(3000)}, shards=2)
    assert dataset.fields["x"] == Field(float, (40,), "sparse")
    assert (dataset.read(slice(None))["x"].tocsr() != matrix).nnz == 0
    assert ids(dataset) == list(range(3000))


def test_a_sparse_tensor_is_a_column(tmp_path):
    values = torch.arange(24).reshape(4, 2, 3) % 11 // 9
    batch = write(tmp_path, {"x": values.to_sparse()}).read(slice(None))["x"]
    assert batch.padded()[0].tolist() == values.tolist()


def test_a_table_is_written_by_columns_and_never_rounded_as_one_array(tmp_path):
    table = pandas.DataFrame({"id": [1, 2**60 + 1], "x": [0.5, 1], "name": ["a", "b"]})
    assert write(tmp_path / "a", table)[1] == {"id": 2**60 + 1, "x": 1, "name": "b"}
    with pytest.raises(LonghaulError, match="would round"):
        write(tmp_path / "b", [table[["id", "x"]]])


def test_a_bad_value_in_a_column_is_refused_by_index(tmp_path):
    column, fields = np.arange(300.0), {"id": Field("u1")}
    with pytest.raises(LonghaulError, match=r"sample 256, field 'id' holds 256\.0"):
        write(tmp_path, {"id": column}, fields=fields, shards=2)
    assert ids(write(tmp_path, {"id": column[:256]}, fields=fields)) == list(range(256))


def test_each_field_has_its_own_compression(tmp_path):
    columns = dict.fromkeys("abc", np.zeros((4, 50)))
    dataset = write(tmp_path, columns, compression={"a": "gzip", "b": "lzf"}, level={"a": 9})
    with h5py.File(dataset.files[0]) as file:
        found = [(file[name].compression, file[name].compression_opts) for name in "abc"]
    assert found == [("gzip", 9), ("lzf", None), (None, None)]


@pytest.mark.parametrize("options", [{}, {"processes": 2}, {"progress": False}])
def test_progress_reaches_the_total(tmp_path, monkeypatch, caplog, options):
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0)
    with caplog.at_level(logging.INFO):
        write(tmp_path, Numbered(20), **options)
    assert caplog.messages[-1:] == ([] if "progress" in options else ["20 of 20 samples"])


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "sample 99"), (lambda: os._exit(1), LonghaulError, "died")],
)
def test_a_failing_process_adds_nothing(tmp_path, fault, error, message):
    write(tmp_path, Numbered(3))
    before = set(tmp_path.iterdir())
    with pytest.raises(error, match=message):
        write(tmp_path, Numbered(100, fault), mode="append", processes=2)
    assert set(tmp_path.iterdir()) == before
    assert ids(Dataset(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "w"}, "not a mode"),
        ({"shards": 0}, "shards is 0"),
        ({"shard_bytes": "1G"}, "shard_bytes is '1G'"),
        ({"shards": 1, "shard_bytes": 1}, "both"),
        ({"processes": None}, "processes is None"),
        ({"prefix": "../x"}, "prefix"),
        ({"fields": "x"}, "fields is 'x'"),
        ({"fields": {"x": "f4"}}, "Field"),
        ({"fields": {"y": Field(int)}}, "sample 0 has the fields"),
        ({"compression": {"y": "gzip"}}, "'y', which is not a field"),
        ({"compression": "zstd", "level": 23}, "1 to 22"),
        ({"splits": {"train": [1]}}, "split 'train'"),
        ({"splits": ["train"]}, "splits is not a dict"),
        ({"samples": iter([{"x": 1}]), "splits": {"train": [1]}}, "split 'train'"),
        ({"samples": iter([{"x": 1}]), "shards": 2}, "iterator"),
        ({"samples": []}, "no sample"),
        ({"samples": 3}, "Give a dataset"),
        ({"samples": {"x": 1}}, "single sample in a list"),
        ({"samples": {"x": [1], "y": [1, 2]}}, "different lengths"),
        ({"samples": [{"a/b": 1}]}, "cannot name a field"),
        ({"samples": [(1, 2)], "fields": ["x"]}, "sample 0 has 2 items"),
    ],
)
def test_a_wrong_option_is_named_and_leaves_no_file(tmp_path, options, message):
    with pytest.raises(LonghaulError, match=message):
        write(tmp_path, **{"samples": [{"x": 1}]} | options)
    assert not list(tmp_path.iterdir())


def test_writing_and_reading_import_neither_torch_nor_scipy(tmp_path):
    script = (
        "import sys; from longhaul.shards import write\n"
        "write(sys.argv[1], {'x': [[1], [1, 2]]}).read([0, 1])['x'].padded()\n"
        "assert not {'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)


def test_the_manifest_does_not_grow_with_a_shard(tmp_path, compression):
    columns = {
        "x": np.ones((300, 8192)),
        "r": [np.ones(n * 30) for n in range(300)],
        "id": range(300),
    }
    write(tmp_path, columns, compression={"x": compression, "r": compression})
    assert (tmp_path / "manifest.json").stat().st_size < 2000
