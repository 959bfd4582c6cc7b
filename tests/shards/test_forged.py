"""A folder from elsewhere, whose checksums say nothing of its writer's intent."""

import hashlib
import io
import json
import os
import zlib
from dataclasses import replace

import h5py
import numpy as np
import pytest
import zstandard

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, Field, clean, export_cerebras, write, write_manifest
from tests.capped import refusals
from tests.formats.traps import Trap, header, hollow
from tests.shards.forging import edit, rewrite

VALUES = np.arange(12.0).reshape(4, 3)


def dense(folder, compression=None, **options):
    return write(folder, {"x": VALUES}, compression=compression, progress=False, **options)


def claiming(samples, row_bytes, size=None, block_rows=1):
    def forge(folder):
        dense(folder, "zstd")
        edit(folder, change)

    def change(document):
        (entry,) = document["shards"]
        document["fields"]["x"] = {"kind": "dense", "dtype": "|u1", "shape": [row_bytes]}
        entry["arrays"]["x"][:3] = samples, row_bytes, block_rows
        entry.update(samples=samples, bytes=size or entry["bytes"])

    return forge


def edited(change):
    return lambda folder: (dense(folder), edit(folder, change))


def with_splits(folder, content):
    dense(folder, splits={"train": [0]})
    (folder / "s.npy").write_bytes(content)
    described = {"file": "s.npy", "sha256": hashlib.sha256(content).hexdigest()}
    edit(folder, lambda document: document["splits"].update(described))


def with_chunk(compression, chunk):
    return lambda folder: rewrite(
        dense(folder, compression), lambda file: file["x"].id.write_direct_chunk((0, 0), chunk)
    )


def gzip_of_gigabytes():
    packer = zlib.compressobj(9)
    first, more = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + more * 2000


def in_place_of(name, make):
    def forge(folder):
        path = folder / (name or dense(folder).files[0])
        folder.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        make(path)

    return forge


def cerebras(folder, change):
    folder.mkdir()
    with h5py.File(folder / "0.h5", "w") as file:
        file.attrs["n_examples"] = 2
        file["example_0/x"], file["example_1/x"] = VALUES, VALUES
        change(file)


def announcing(name, shape, **storage):
    def change(file):
        del file[name]
        file.create_dataset(name, shape, VALUES.dtype, **storage)

    return lambda folder: cerebras(folder, change)


PAST_A_LIMIT = [
    (claiming(2**40, 0, block_rows=2**40), "does not fit in"),
    (claiming(2**40, 1, size=2**50), "but was written with 1,125,899,906,842,624"),
    (claiming(1, 2**33), "does not fit in"),
    (claiming(1, 2**50, size=2**60), "too large for a sample"),
    (claiming(1, 1, size=2**60), "cannot be mapped"),
    (edited(lambda d: d["fields"]["x"].update(shape=[1] * 40)), "field 'x' is dense"),
    (edited(lambda d: d["shards"][0].update(frame=[[0, 999]] * 10**4)), "for 'frame'"),
    (edited(lambda d: d["attributes"].update(a=json.loads("[" * 64 + "]" * 64))), "64 levels"),
    (in_place_of("manifest.json", lambda path: path.write_text("[" * 10**6)), "is damaged"),
    (
        in_place_of("manifest.json", lambda path: hollow(path, b"{", 2**32)),
        "the limit of 536,870,912",
    ),
    (in_place_of("manifest.json", os.mkfifo), "is not a plain file"),
    (in_place_of("", os.mkfifo), "is not a plain file"),
    (in_place_of("0.h5", os.mkfifo), "is not a plain file"),
    (lambda folder: with_splits(folder, header((2**40,), "<i8")), "does not hold the split"),
    (with_chunk("gzip", gzip_of_gigabytes()), "is damaged"),
    (with_chunk("zstd", zstandard.compress(bytes(2**24))), "the wrong size"),
    (announcing("example_0/x", (2**17, 2**17)), "too small to hold"),
    (announcing("example_1/x", (4, 3), chunks=(2**27, 3), maxshape=(None, 3)), "larger ones"),
]


def test_what_is_past_a_limit_is_refused_by_name_under_a_cap_on_memory_and_time(tmp_path):
    attempts = []
    for number, (forge, expected) in enumerate(PAST_A_LIMIT):
        forge(folder := tmp_path / str(number))
        split = "train" if "split" in expected else None
        attempts.append(f"Dataset({str(folder)!r}, {split!r}).read(slice(2))")
    found = refusals("from longhaul.shards import Dataset", *attempts, cpu_s=15)
    for number, (message, (_, expected)) in enumerate(zip(found, PAST_A_LIMIT, strict=True)):
        assert message.startswith(str(tmp_path / str(number)))
        assert expected in message


def test_what_a_reader_would_refuse_is_not_written(tmp_path):
    with pytest.raises(LonghaulError, match="nest over 64 levels"):
        dense(tmp_path, attributes={"a": json.loads("[" * 64 + "]" * 64)})
    with pytest.raises(LonghaulError, match="cannot have 32 axes"):
        write(tmp_path, [np.ones((1,) * 32)])
    assert dense(tmp_path, attributes={"a": json.loads("[" * 63 + "]" * 63)}).attributes


def test_blank_samples_under_the_best_compression_are_within_the_limits(tmp_path):
    dataset = write(tmp_path, {"x": np.zeros((1, 2**26), "u1")}, compression="zstd")
    assert 2**26 / dataset.shards[0].bytes > 10_000
    assert not dataset[0]["x"].any()


@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        ("r/offsets", 2, 10**6, "altered in the offsets"),
        ("r/shapes", (1, 0), 3, "does not fit its own shape"),
        ("r/shapes", 1, [1, 4], "does not fit its own shape"),
        ("r/shapes", 1, [-2, -2], "does not fit its own shape"),
        ("s/shapes", 1, [2**40, 2**40], "does not fit its own shape"),
        ("s/indices", -1, 4, "does not fit its own shape"),
        ("t/values", 1, 0xFF, "is not UTF-8"),
    ],
)
def test_a_sample_that_contradicts_itself_is_not_handed_out(tmp_path, array, place, value, message):
    fields = {"r": Field(float, (None, 2)), "s": Field(float, (None, None), "sparse")}
    dataset = write(tmp_path, [{"r": np.eye(2), "s": np.eye(2), "t": "a"}] * 2, fields=fields)
    rewrite(dataset, lambda file: file[array].__setitem__(place, value))
    assert Dataset(tmp_path)[0]["t"] == "a"
    with pytest.raises(LonghaulError, match=f"{dataset.files[0].name} .*{message}"):
        Dataset(tmp_path).read([0, 1])


def test_a_manifest_cannot_lead_a_read_past_the_end_of_an_array(tmp_path):
    dense(tmp_path)
    edit(tmp_path, lambda document: document["shards"][0].update(samples=9), reseal=True)
    with pytest.raises(LonghaulError, match="'x' is not of the size that the samples"):
        Dataset(tmp_path)


def test_a_split_file_is_not_unpickled(tmp_path):
    np.save(stream := io.BytesIO(), np.array([Trap(tmp_path / "sprung")]))
    with_splits(tmp_path, stream.getvalue())
    with pytest.raises(LonghaulError, match=r"not a \.npy file of int64"):
        Dataset(tmp_path, "train")
    assert not (tmp_path / "sprung").exists()


@pytest.fixture(params=["link", "virtual", "raw"])
def lead_outside(request, tmp_path):
    """Makes a name in a file stand for the same values, in a file outside its folder."""
    mine = dense(tmp_path / "mine", "lzf").files[0]
    (tmp_path / "raw").write_bytes(VALUES.tobytes())

    def lead(file, name):
        attributes = dict(file[name].attrs)
        del file[name]
        if request.param == "link":
            file[name] = h5py.ExternalLink(mine, "/x")
            return
        if request.param == "virtual":
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[...] = h5py.VirtualSource(mine, "x", VALUES.shape)
            file.create_virtual_dataset(name, layout)
        else:
            file.create_dataset(name, VALUES.shape, VALUES.dtype, external=tmp_path / "raw")
        file[name].attrs.update(attributes)

    return lead


OUTSIDE = "is a link|is virtual, or lies in other files"


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_shard_cannot_lead_to_another_file(tmp_path, lead_outside, compression):
    folder = tmp_path / "theirs"
    rewrite(dense(folder, compression), lambda file: lead_outside(file, "x"))
    with pytest.raises(LonghaulError, match=OUTSIDE):
        Dataset(folder).read([0])
    with pytest.raises(LonghaulError, match=OUTSIDE):
        write_manifest(folder, Dataset(folder).shards)


@pytest.mark.parametrize("name", ["example_0/x", "example_1/x"])
def test_an_example_of_cerebrass_cannot_lead_to_another_file(tmp_path, lead_outside, name):
    cerebras(tmp_path / "theirs", lambda file: lead_outside(file, name))
    with h5py.File(tmp_path / "theirs" / "0.h5") as file:
        np.testing.assert_array_equal(file[name], VALUES)
    with pytest.raises(LonghaulError, match=OUTSIDE):
        Dataset(tmp_path / "theirs").read([0, 1])


@pytest.mark.parametrize(
    "name", ["../mine", "{}/mine", "..\\mine", "..", "a\0", "\ud800"], ids=ascii
)
def test_a_clean_up_deletes_nothing_outside_the_folder(tmp_path, name):
    (mine := tmp_path / "mine").touch()
    dense(tmp_path / "theirs")
    edit(tmp_path / "theirs", lambda d: d.update(replaced=[name.format(tmp_path)]))
    with pytest.raises(LonghaulError, match="cannot name a file of the dataset"):
        clean(tmp_path / "theirs")
    assert mine.exists()


def test_the_names_of_fields_and_splits_never_become_paths(tmp_path):
    folder, split = tmp_path / "a" / "theirs", "../../out"
    write(folder, {"..": VALUES}, splits={split: [1]})
    dataset = write(folder, {"..": VALUES}, splits={split: [2]}, mode="append")
    export_cerebras(folder.parent / "export", {"train": Dataset(folder, split)})
    with pytest.raises(LonghaulError, match="cannot start a file's name"):
        export_cerebras(folder.parent / "other", dict.fromkeys(dataset.splits, dataset))
    assert sorted(os.listdir(tmp_path) + os.listdir(folder.parent)) == ["a", "export", "theirs"]
    edit(folder, lambda d: d["fields"].update({"../x": d["fields"][".."]}))
    with pytest.raises(LonghaulError, match="for 'fields'"):
        Dataset(folder)


@pytest.mark.parametrize("way", ["no shuffle", "a filter skipped", "other chunks", "no filter"])
def test_a_shard_that_another_tool_has_repacked_is_not_listed(tmp_path, way):
    def repack(file):
        attributes, storage = dict(file["x"].attrs), {"compression": "gzip", "shuffle": True}
        storage |= {"no shuffle": {"shuffle": False}, "no filter": {"compression": None}}.get(
            way, {}
        )
        del file["x"]
        chunks = (2, 3) if way == "other chunks" else (4, 3)
        file.create_dataset("x", data=VALUES, chunks=chunks, **storage).attrs.update(attributes)
        if way == "a filter skipped":
            file["x"].id.write_direct_chunk((0, 0), VALUES.tobytes(), filter_mask=3)

    rewrite(dataset := dense(tmp_path, "gzip"), repack)
    shard = replace(dataset.shards[0], bytes=dataset.files[0].stat().st_size)
    with pytest.raises(LonghaulError, match=r"as longhaul does it|not compressed"):
        write_manifest(tmp_path, [shard])
