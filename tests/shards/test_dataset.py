import fcntl
import mmap
import multiprocessing
import operator
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.shards import (
    Dataset,
    Field,
    free_memory,
    hdf5,
    mapping,
    reader,
    write,
    write_manifest,
)


def open_shards(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def mapped_shards(folder):
    return [at for at in psutil.Process().memory_maps() if at.path.startswith(str(folder))]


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


@pytest.mark.slow
def test_files_open_late_stay_few_and_close(tmp_path, build, compression, monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_OPEN_FILES", 3)
    monkeypatch.setattr(reader, "MAX_MAPPED_SHARDS", 3)
    build([2] * 8, compression)
    with Dataset(tmp_path) as dataset:
        assert not mapped_shards(tmp_path)
        batch = dataset.read(slice(None))
        assert len(mapped_shards(tmp_path)) == 8
        assert len(open_shards(tmp_path)) == (3 if compression == "lzf" else 0)
        dataset.read([0])
        assert len(mapped_shards(tmp_path)) == 1
    assert not open_shards(tmp_path)
    assert not mapped_shards(tmp_path)
    assert batch["id"].tolist() == list(range(16))


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="no THP")
@pytest.mark.parametrize(("limit", "expected"), [(None, True), (2**22, False)])
def test_huge_pages_are_asked_for_only_where_all_fits(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(free_memory, "cgroup_memory_free", lambda: limit)
    dataset = write(tmp_path, {"x": np.ones((2, 2**20), "u1")})
    assert dataset[1]["x"].all()
    own = Path("/proc/self/smaps").read_text().split(str(dataset.files[0]))[1]
    assert ("hg" in re.search("VmFlags:(.*)", own)[1].split()) == expected


@pytest.mark.slow
def test_threads_read_right_while_evicting_each_other(tmp_path, build, compression, monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_OPEN_FILES", 1)
    monkeypatch.setattr(reader, "MAX_MAPPED_SHARDS", 1)
    monkeypatch.setattr(reader, "MIN_PARALLEL_BYTES", 0)
    samples = build([20] * 4, compression, width=2000)
    dataset = Dataset(tmp_path, threads=3)
    requests = np.random.default_rng(0).integers(0, 80, (40, 8))
    with ThreadPoolExecutor(4) as threads:
        for indices, batch in zip(requests, threads.map(dataset.read, requests), strict=True):
            np.testing.assert_array_equal(batch["x"], samples["x"][indices])
    assert len(open_shards(tmp_path)) <= 1


@pytest.mark.parametrize("width", [0, 3, 4096, 5000, 20000])
def test_a_batch_can_be_read_into_the_callers_arrays(tmp_path, build, compression, width):
    samples = build((9, 9, 9), compression, width)
    indices = np.random.default_rng(0).integers(0, 27, 40)
    space = np.full((42, width), -1, np.float32)
    Dataset(tmp_path).read_into(indices, {"x": space[1:-1]})
    np.testing.assert_array_equal(space[1:-1], samples["x"][indices])
    assert (space[[0, -1]] == -1).all()


@pytest.mark.parametrize(
    "out", [np.zeros((2, 3)), np.zeros((1, 3), "f4"), np.zeros((3, 2), "f4").T, [[0] * 3] * 2]
)
def test_an_array_that_does_not_fit_is_not_read_into(tmp_path, build, out):
    build()
    with pytest.raises(LonghaulError, match=r"'x' .* float32 \(2, 3\)"):
        Dataset(tmp_path).read_into([0, 1], {"x": out})


def test_every_way_of_reading_goes_through_a_subclass(tmp_path, build):
    class Negated(Dataset):
        def read(self, indices, fields=None):
            return {name: -values for name, values in super().read(indices, fields).items()}

    build()
    out = {"id": np.zeros(2, np.int64)}
    Negated(tmp_path).read_into([3, 7], out)
    assert (out["id"].tolist(), Negated(tmp_path)[-1]["id"]) == ([-3, -7], -11)


def test_several_folders_read_as_one(tmp_path):
    write(tmp_path / "a", {"x": [0, 1, 2]}, shards=2, splits={"val": [2, 0], "own": [1]})
    write(tmp_path / "b", {"x": [3, 4]}, compression="gzip", splits={"val": [1]})
    write(tmp_path / "c", {"x": [0.5]})
    both = Dataset([tmp_path / "a", str(tmp_path / "b")], "val")
    assert both.read(slice(None))["x"].tolist() == [2, 0, 4]
    assert (both.splits, both.shard_starts.tolist()) == (("val",), [0, 1, 3, 5])
    with pytest.raises(LonghaulError, match="b has no split 'own'"):
        Dataset([tmp_path / "a", tmp_path / "b"], "own")
    with pytest.raises(LonghaulError, match=r"c holds x: float64 .*a holds x: int64"):
        Dataset([tmp_path / "a", tmp_path / "c"])


def test_copies_of_the_shards_are_read_and_checked_in_their_place(tmp_path, build):
    build((5, 5))
    dataset = Dataset(tmp_path)
    dataset.read([0, 9])
    copies = [path.rename(path.with_suffix(".copy")) for path in dataset.files]
    assert dataset.with_files(copies).read([0, 9])["id"].tolist() == [0, 9]
    with pytest.raises(LonghaulError, match=r"1\.copy is not the shard"):
        dataset.with_files(copies[::-1]).read([0])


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


def test_a_shard_cut_under_a_wide_batch_is_an_error_and_not_a_signal(tmp_path, build, monkeypatch):
    monkeypatch.setattr(mapping, "STAT_EVERY_S", 3600)
    build([2] * 20, width=2000)
    dataset = Dataset(tmp_path)
    dataset.read(slice(None))
    os.truncate(tmp_path / "13.h5", 100)
    with pytest.raises(LonghaulError, match=r"13\.h5 has 100 bytes"):
        dataset.read(slice(None))


def test_a_cut_within_a_shards_last_page_gives_no_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "STAT_EVERY_S", 3600)
    dataset = write(tmp_path, {"x": np.arange(1, 13)}, shards=6)
    dataset.read(slice(None))
    path, size = dataset.files[3], dataset.shards[3].bytes
    os.truncate(path, size - size % mmap.PAGESIZE + 1)
    with pytest.raises(LonghaulError, match=f"{path.name} has .* bytes"):
        dataset.read(slice(None))


@pytest.mark.parametrize("indices", [[26], slice(None)])
def test_a_shard_altered_after_its_check_is_checked_again(tmp_path, build, monkeypatch, indices):
    monkeypatch.setattr(mapping, "STAT_EVERY_S", 0 if indices == slice(None) else 3600)
    samples = build([2] * 20)
    dataset, path = Dataset(tmp_path), tmp_path / "13.h5"
    dataset.read(slice(None))
    os.utime(path, (0, 0))
    np.testing.assert_array_equal(dataset.read(indices)["x"], samples["x"][indices])
    path.write_bytes(path.read_bytes().replace(samples["x"][26].tobytes(), bytes(12)))
    with pytest.raises(LonghaulError, match=r"13\.h5 has been altered"):
        dataset.read(indices)


@pytest.mark.slow
def test_a_flipped_bit_anywhere_is_an_error_that_names_the_shard(tmp_path, compression):
    samples = [{"x": np.arange(3.0) + n, "r": np.ones(n), "t": "é" * n} for n in range(5)]
    fields = {"r": Field(float, (None,), "sparse")}
    dataset = write(tmp_path, samples, fields=fields, compression=compression)
    (path,), expected = dataset.files, pickle.dumps(dataset.read(slice(None)))
    whole, unnoticed = path.read_bytes(), []
    with path.open("r+b", buffering=0) as stream:
        for position in range(0, len(whole), 23 if compression else 3):
            dataset.close()
            os.pwrite(stream.fileno(), bytes([whole[position] ^ 1 << position % 8]), position)
            try:
                unnoticed.append(pickle.dumps(dataset.read(slice(None))))
            except LonghaulError as error:
                message = str(error)
                assert path.name in message
            os.pwrite(stream.fileno(), whole[position : position + 1], position)
    # A compressed stream has a few bits that no decoder looks at.
    assert len(unnoticed) <= (4 if compression else 0)
    assert set(unnoticed) <= {expected}


def test_a_dataset_takes_a_slice_or_a_fields_name_and_prints_what_it_holds(tmp_path):
    samples = [{"id": n, "atoms": np.full((n + 1, 3), n, "f4")} for n in range(5)]
    whole = write(tmp_path / "d", samples, splits={"odd": [3, 1]}, shards=2, progress=False)
    odd = Dataset(tmp_path / "d", "odd")
    assert (odd["id"].tolist(), whole[-2::-2]["id"].tolist()) == ([3, 1], [3, 1])
    np.testing.assert_array_equal(odd["atoms"][0], samples[3]["atoms"])
    with pytest.raises(LonghaulError, match="has no field 'atom'"):
        odd["atom"]
    title, *fields, splits = repr(whole).splitlines()
    assert title == f"Dataset('{tmp_path}/d'): 5 samples, from 2 shards"
    assert (sorted(fields), splits) == (
        ["  atoms: float32 (None, 3)", "  id: int64 ()"],
        "Splits: odd",
    )
    assert "split 'odd'): 2 samples" in repr(odd)
