import dataclasses
import fcntl
import hashlib
import json
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, Field, Shard, write_manifest, write_shard

DTYPES = [np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
COMPRESSIONS = st.sampled_from([None, "gzip", "lzf", "zstd"])


def cut(samples, stops):
    starts = [0, *sorted(stops)]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        yield {name: values[start:stop] for name, values in samples.items()}


def unequal_blocks(count=150):
    rng = np.random.default_rng(1)
    return {
        "label": np.arange(count),
        "mask": rng.random((count, 3000)) < 0.1,
        "wave": rng.integers(0, 9, (count, 10, 30)).astype(np.float32),
    }


@st.composite
def datasets(draw):
    count = draw(st.integers(0, 12))
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
    names = draw(st.sets(st.sampled_from(["x", "φ", "two words", ".."]), min_size=1))
    dtypes = st.sampled_from([dtype for dtype in DTYPES if dtype.char not in "gG"])
    return count, {
        name: draw(arrays.arrays(dtypes, (count, *draw(shapes)))) for name in sorted(names)
    }


@given(datasets(), st.lists(st.integers(0, 12), max_size=3), COMPRESSIONS)
def test_what_is_written_reads_back_bit_for_bit(tmp_path_factory, drawn, stops, compression):
    folder, (count, samples) = tmp_path_factory.mktemp("shards"), drawn
    shard = write_shard(folder / "a.h5", cut(samples, stops), count, compression=compression)
    write_manifest(folder, [shard])
    found = Dataset(folder).read(slice(None))
    assert found.keys() == samples.keys()
    for name, values in samples.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape)
        assert found[name].tobytes() == values.tobytes()


def test_every_number_type_reads_back_with_and_without_longhaul(tmp_path, compression):
    values = np.arange(2200).reshape(1100, 2) % 100 / 3
    samples = {d.char: (values * (1 + 2j if d.kind == "c" else 1)).astype(d) for d in DTYPES}
    shard = write_shard(tmp_path / "a.h5", [samples], 1100, compression=compression)
    write_manifest(tmp_path, [shard])
    with h5py.File(tmp_path / "a.h5") as file:
        ours = Dataset(tmp_path).read(slice(None))
        for name, expected in samples.items():
            np.testing.assert_array_equal(ours[name], expected, strict=True)
            if compression != "zstd":  # h5py needs a plugin for it
                assert file[name].compression == compression
                np.testing.assert_array_equal(file[name][:], expected, strict=True)


@given(st.lists(st.integers(0, 150), max_size=6), COMPRESSIONS)
def test_batch_boundaries_and_field_order_change_no_byte(tmp_path_factory, stops, compression):
    path, samples = tmp_path_factory.mktemp("shards") / "a.h5", unequal_blocks()
    whole = write_shard(path, [samples], 150, compression=compression)
    pieces = cut(dict(reversed(samples.items())), stops)
    assert write_shard(path, pieces, 150, compression=compression) == whole


def test_a_shard_records_no_time(tmp_path, compression):
    write_shard(tmp_path / "a.h5", [{"x": np.arange(3)}], 3, compression=compression)
    content = (tmp_path / "a.h5").read_bytes()
    # Bit 5 of the flags, which follow an object header's signature and version, marks times.
    flags = [header[0] for header in content.split(b"OHDR\x02")[1:]]
    assert len(flags) == 4
    assert not any(flag & 0x20 for flag in flags)


def test_byte_order_and_memory_order_change_no_byte(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    foreign = np.asfortranarray(values.astype(values.dtype.newbyteorder()))
    path = tmp_path / "a.h5"
    assert write_shard(path, [{"x": foreign}], 2) == write_shard(path, [{"x": values}], 2)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant != 63, reason="needs x86 long doubles")
def test_the_padding_of_long_doubles_changes_no_byte(tmp_path):
    clean, dirty = np.arange(4, dtype=np.longdouble), np.arange(4, dtype=np.longdouble)
    dirty.view(np.uint8).reshape(4, -1)[:, 10:] = 0xAB
    path = tmp_path / "a.h5"
    assert write_shard(path, [{"x": dirty}], 4) == write_shard(path, [{"x": clean}], 4)


def test_the_record_describes_the_file_and_survives_json(tmp_path):
    shard = write_shard(tmp_path / "a.h5", [{"x": np.arange(3)}], np.int64(3))
    content = (tmp_path / "a.h5").read_bytes()
    assert shard == Shard("a.h5", 3, len(content), hashlib.sha256(content).hexdigest())
    assert Shard(**json.loads(json.dumps(dataclasses.asdict(shard)))) == shard


def test_plain_fields_are_aligned_and_checksummed_as_documented(tmp_path):
    samples = unequal_blocks() | {"odd": np.ones(150, np.uint8)}
    write_shard(tmp_path / "a.h5", [samples], 150)
    with h5py.File(tmp_path / "a.h5") as file:
        for name, values in samples.items():
            assert file[name].id.get_offset() % 64 == 0
            size = file[name].attrs["block_samples"]
            expected = [zlib.crc32(values[at : at + size]) for at in range(0, 150, size)]
            assert file["_checksums"][name][:].tolist() == expected


def test_a_higher_gzip_level_gives_a_smaller_file(tmp_path):
    fast, small = (
        write_shard(tmp_path / "a.h5", [unequal_blocks(20)], 20, compression="gzip", level=level)
        for level in (1, 9)
    )
    assert small.bytes < fast.bytes


def test_threads_write_the_same_bytes_as_one(tmp_path, compression):
    def write(number):
        batches = cut(unequal_blocks(), [10, 70])
        return write_shard(tmp_path / f"{number}.h5", batches, 150, compression=compression).sha256

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, range(4))) == {write(4)}


def test_memory_does_not_grow_with_the_shard(tmp_path):
    batches = ({"x": np.zeros((8, 4096))} for _ in range(64))
    tracemalloc.start()
    try:
        shard = write_shard(tmp_path / "a.h5", batches, 512)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < shard.bytes / 4


def test_a_writer_takes_no_file_lock(tmp_path):
    def batches():
        yield {"x": np.arange(3)}
        (unfinished,) = tmp_path.iterdir()
        with unfinished.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)

    write_shard(tmp_path / "a.h5", batches(), 3)


def test_a_narrower_batch_is_widened(tmp_path):
    batches = [{"x": np.array([0.5])}, {"x": np.array([2**31 - 1], np.int32)}]
    write_manifest(tmp_path, [write_shard(tmp_path / "a.h5", batches, 2)])
    dataset = Dataset(tmp_path)
    assert dataset.fields == {"x": Field(np.dtype(float), ())}
    assert dataset.read([0, 1])["x"].tolist() == [0.5, 2**31 - 1]


ONE = np.zeros(1)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batch"),
        ([{}], "no field"),
        ([{"x": ONE}], "2 samples were announced, but the batches hold 1"),
        ([{"x": ONE}] * 3, "hold at least 3"),
        ([{"x": ONE}, {"y": ONE}], "same fields"),
        ([{"x": ONE}, {"x": np.zeros((1, 1))}], "one type and shape"),
        ([{"x": ONE.astype(np.float32)}, {"x": ONE}], "one type and shape"),
        ([{"x": ONE}, {"x": np.array([2**53 + 1])}], "one type and shape"),
        ([{"x": ONE}, {"x": ONE + 1j}], "one type and shape"),
        ([{"x": ONE, "y": np.zeros(2)}], "different lengths"),
        ([{"x": np.float32(1)}], "single number"),
        ([{"x": [[1], [1, 2]]}], "not an array"),
        ([{"x": np.array(["a", "b"])}], "numbers, bool"),
        ([{"x": np.zeros(2, "m8[s]")}], "numbers, bool"),
        ([{"x": [0.5, 2**53 + 1]}], "would round"),
        ([{"x": np.ma.array([1, 2], mask=[0, 1])}], "masked"),
        *[([{name: ONE}], "cannot name") for name in ("", ".", "a/b", "a\0", "_checksums", 1)],
    ],
)
def test_batches_that_do_not_fit_leave_no_file(tmp_path, batches, message):
    with pytest.raises(LonghaulError, match=f"a.h5.*{message}"):
        write_shard(tmp_path / "a.h5", batches, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("compression", "level"), [("zip", None), ("gzip", 0), ("gzip", 10), ("lzf", 1), (None, 1)]
)
def test_an_unknown_compression_or_level_is_refused(tmp_path, compression, level):
    with pytest.raises(LonghaulError, match="Use"):
        write_shard(tmp_path / "a.h5", [{"x": ONE}], 1, compression=compression, level=level)


def test_a_guard_that_raises_keeps_the_old_file(tmp_path):
    def guard():
        raise TimeoutError

    (tmp_path / "a.h5").write_text("old")
    with pytest.raises(TimeoutError):
        write_shard(tmp_path / "a.h5", [{"x": ONE}], 1, guard=guard)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


WRITE_WITHOUT_ROOM = """
import errno, pathlib, resource, sys
import numpy as np
from longhaul.shards import write_shard

path = pathlib.Path(sys.argv[1])
batch = {"x": np.random.default_rng(0).random((40, 1000)), "y": np.arange(40)}
for room_bytes in (100_000, 200):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, room_bytes))
    for compression in (None, "gzip", "lzf"):
        try:
            write_shard(path, [batch], 40, compression=compression)
        except OSError as error:
            assert error.errno == errno.EFBIG
write_shard(path, [batch], 40)
"""


def test_a_full_disk_is_an_os_error_and_not_a_crash(tmp_path):
    command = [sys.executable, "-B", "-c", WRITE_WITHOUT_ROOM, tmp_path / "a.h5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("OSError")
    assert not list(tmp_path.iterdir())
