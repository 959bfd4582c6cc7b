import fcntl
import multiprocessing
import operator
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, pool, write_manifest


def open_shards(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_any_selection_reads_as_it_would_from_an_array(tmp_path, build, compression):
    samples = build((0, 21, 0, 1, 18), compression, width=2000)
    dataset = Dataset(tmp_path)
    masks = st.lists(st.booleans(), min_size=40, max_size=40)

    @given(st.slices(40) | st.lists(st.integers(-40, 39)) | masks)
    def check(indices):
        batch = dataset.read(indices)
        for name, values in samples.items():
            np.testing.assert_array_equal(batch[name], values[indices], strict=True)

    check()


@pytest.mark.parametrize("indices", [slice(0, 2), slice(None), []])
def test_a_batch_is_the_callers_to_change(tmp_path, build, compression, indices):
    samples = build(compression=compression)
    dataset = Dataset(tmp_path)
    dataset.read(indices)["x"][:] = -1
    np.testing.assert_array_equal(dataset.read(indices)["x"], samples["x"][indices])


def test_a_split_is_a_view_in_its_own_order(tmp_path, build):
    build(splits={"train": np.array([9, 2, 11], np.uint8), "test": np.array([])})
    train = Dataset(str(tmp_path), "train")
    assert (len(train), train.splits) == (3, ("test", "train"))
    assert train.indices.tolist() == [9, 2, 11]
    assert not train.indices.flags.writeable
    assert {k: v.tolist() for k, v in train.read([2, 0], ["id"]).items()} == {"id": [11, 9]}
    assert Dataset(tmp_path, "test").read(slice(None))["x"].shape == (0, 3)


def test_an_unknown_split_or_field_is_answered_with_the_known_ones(tmp_path, build):
    build(splits={"train": np.array([0])})
    with pytest.raises(LonghaulError, match=r"no split 'val'\. Use one of: train"):
        Dataset(tmp_path, "val")
    with pytest.raises(LonghaulError, match=r"no field 'y'\. Use one of: id, x"):
        Dataset(tmp_path).read([0], ["y"])


@pytest.mark.parametrize("indices", [[12], [-13], [0.5], [[0]], 0, [True]])
def test_what_is_no_list_of_samples_is_an_index_error(tmp_path, build, indices):
    build()
    with pytest.raises(IndexError):
        Dataset(tmp_path).read(indices)


def test_a_reader_keeps_the_snapshot_that_it_opened(tmp_path, build, monkeypatch):
    build(splits={"train": np.array([11])})
    monkeypatch.chdir(tmp_path)
    dataset = Dataset(".", "train")
    monkeypatch.chdir(tmp_path.parent)
    write_manifest(tmp_path, dataset.shards[:1], splits={"train": np.array([0])})
    assert pickle.loads(pickle.dumps(dataset)).read([0])["id"].tolist() == [11]


def test_files_open_late_stay_few_and_close(tmp_path, build, compression, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN_SHARDS", 3)
    build([2] * 8, compression)
    with Dataset(tmp_path) as dataset:
        assert not open_shards(tmp_path)
        batch = dataset.read(slice(None))
        assert len(open_shards(tmp_path)) == 3
    assert not open_shards(tmp_path)
    assert batch["id"].tolist() == list(range(16))


def test_threads_read_right_while_evicting_each_other(tmp_path, build, compression, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN_SHARDS", 1)
    samples = build([20] * 4, compression, width=2000)
    dataset = Dataset(tmp_path)
    requests = np.random.default_rng(0).integers(0, 80, (40, 8))
    with ThreadPoolExecutor(4) as threads:
        for indices, batch in zip(requests, threads.map(dataset.read, requests), strict=True):
            np.testing.assert_array_equal(batch["x"], samples["x"][indices])
    assert len(open_shards(tmp_path)) <= 1


def test_a_reader_ignores_file_locks(tmp_path, build, compression):
    build(compression=compression)
    with (tmp_path / "0.h5").open("rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        assert Dataset(tmp_path).read([1])["id"].tolist() == [1]


def test_a_used_dataset_works_in_forked_children(tmp_path, build, compression):
    samples = build((40, 40), compression, width=2000)
    dataset = Dataset(tmp_path)
    dataset.read([0, 79])

    def check():
        np.testing.assert_array_equal(dataset.read(slice(None))["x"], samples["x"])

    children = [multiprocessing.get_context("fork").Process(target=check) for _ in range(2)]
    for child in children:
        child.start()
    check()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]


def test_a_used_dataset_works_in_a_spawned_child(tmp_path, build):
    build(compression="lzf")
    dataset = Dataset(tmp_path)
    dataset.read([0, 11])
    with multiprocessing.get_context("spawn").Pool(1) as child:
        assert child.apply(operator.methodcaller("read", [11, 0]), [dataset])["id"][0] == 11


@pytest.mark.parametrize("already_open", [False, True])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_missing_or_cut_shard_is_named(tmp_path, build, compression, harm, already_open):
    build(compression=compression, width=2000)
    dataset = Dataset(tmp_path)
    if already_open:
        dataset.read(slice(None))
    harm(tmp_path / "1.h5")
    with pytest.raises(LonghaulError, match=r"1\.h5 .*build the dataset again"):
        dataset.read([11])
    assert dataset.read([0])["id"].tolist() == [0]


def test_another_shard_of_the_same_size_is_not_taken_for_it(tmp_path, build):
    build((5, 5))
    dataset = Dataset(tmp_path)
    dataset.read([0])
    (tmp_path / "1.h5").replace(tmp_path / "0.h5")
    with pytest.raises(LonghaulError, match=r"0\.h5 is not the shard"):
        dataset.read([0])


def test_an_altered_block_fails_every_time_and_spares_the_others(tmp_path, build):
    samples = build((24,), width=2000)
    path = tmp_path / "0.h5"
    path.write_bytes(path.read_bytes().replace(samples["x"][10].tobytes(), bytes(8000)))
    dataset = Dataset(tmp_path)
    for _ in range(2):
        with pytest.raises(LonghaulError, match=r"0\.h5 .* samples 8 to 15 of field 'x'"):
            dataset.read([8])
    np.testing.assert_array_equal(dataset.read([7, 16])["x"], samples["x"][[7, 16]])


def test_a_flipped_bit_anywhere_gives_an_error_or_the_right_numbers(tmp_path, build, compression):
    samples = build((30,), compression)
    path = tmp_path / "0.h5"
    whole, errors = path.read_bytes(), []
    for position in range(0, len(whole), 23):
        content = bytearray(whole)
        content[position] ^= 1 << position % 8
        path.unlink()
        path.write_bytes(content)
        try:
            batch = Dataset(tmp_path).read(slice(None))
        except LonghaulError as error:
            errors.append(str(error))
        else:
            np.testing.assert_equal(batch, samples)
    assert errors
    assert all("0.h5" in error and "build the dataset again" in error for error in errors)
