import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, Field, export_cerebras, write

IMAGES = np.random.default_rng(0).integers(0, 255, (36, 1, 4, 5), np.uint8)


@pytest.fixture
def theirs(tmp_path):
    """Twelve files of examples, and one with none, which their list leaves out."""
    folder = tmp_path / "their data" / "train_input"
    folder.mkdir(parents=True)
    for number in range(13):
        with h5py.File(folder / f"data-{number}_p0.h5", "w") as file:
            for row, index in enumerate(range(36)[3 * number : 3 * number + 3]):
                file[f"example_{row}/image"], file[f"example_{row}/label"] = IMAGES[index], index
            file.attrs["n_examples"] = len(file)
    lines = [f"/old place/train_input/data-{number}_p0.h5 3\n" for number in range(12)]
    (folder.parent / "meta_train_input.dat").write_text("".join(lines))
    (folder.parent / "data_params.json").write_text("{}")
    (folder / "._data-0_p0.h5").write_text("what macOS leaves on a copy")
    return folder


@pytest.mark.parametrize(
    "meta", [bytes, lambda text: text.replace(b"\n", b"\r\n\r\n").decode().encode("utf-16"), None]
)
def test_their_folder_reads_in_order_and_converts(tmp_path, theirs, meta):
    path = theirs.parent / "meta_train_input.dat"
    path.write_bytes(meta(path.read_bytes())) if meta else path.unlink()
    dataset = Dataset(theirs)
    assert dataset.fields == {"image": Field("u1", (1, 4, 5)), "label": Field(int)}
    for found in (dataset, Dataset([theirs, theirs]), write(tmp_path / "ours", dataset)):
        batch = found.read([35, 0, 7, 7])
        np.testing.assert_equal(batch, {"image": IMAGES[[35, 0, 7, 7]], "label": [35, 0, 7, 7]})


def reshape_an_example(path):
    with h5py.File(path, "r+") as file:
        del file["example_1/image"]
        file["example_1/image"] = IMAGES[0, 0]


def drop_an_example(path):
    with h5py.File(path, "r+") as file:
        del file["example_2"]


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 3000), reshape_an_example, drop_an_example]
)
def test_a_missing_cut_or_odd_file_is_named(theirs, harm):
    harm(theirs / "data-4_p0.h5")
    with pytest.raises(LonghaulError, match=r"data-4_p0\.h5"):
        Dataset(theirs).read(slice(None))


def test_a_stray_file_and_a_wrong_line_are_named(theirs):
    h5py.File(theirs / "notes.h5", "w").close()
    with pytest.raises(LonghaulError, match=r"notes\.h5 has no attribute n_examples"):
        Dataset(theirs)
    (theirs.parent / "meta_train_input.dat").write_text("data-0_p0.h5 3\ndata-1_p0.h5\n")
    with pytest.raises(LonghaulError, match=r"input\.dat, line 2, is not a file's path and"):
        Dataset(theirs)


@pytest.mark.parametrize("mode", ["create", "append", "refresh"])
def test_no_write_hides_their_samples(theirs, mode):
    with pytest.raises(LonghaulError, match="would hide its samples"):
        write(theirs, {"image": IMAGES[:1], "label": [0]}, mode=mode)
    assert len(Dataset(theirs)) == 36


def test_the_top_folder_is_answered_with_its_splits(theirs):
    with pytest.raises(LonghaulError, match="Open a split's folder in it: train_input"):
        Dataset(theirs.parent)


def test_an_export_has_their_groups_and_side_files(tmp_path):
    columns = {"image": IMAGES, "label": np.arange(36)}
    splits = {"train_input": range(35, 5, -1), "eval_input": [0, 1]}
    write(tmp_path / "ours", columns, splits=splits)
    datasets = {split: Dataset(tmp_path / "ours", split) for split in splits}
    target, params = tmp_path / "out", {"train_input": {"image_shape": [4, 5, 1]}}
    export_cerebras(target, datasets, files=11, prefix="steel", params=params)
    record = json.loads((target / "data_params.json").read_text())
    assert record["train_input"] == params["train_input"]
    for split, indices in splits.items():
        labels = []
        for line in (target / f"meta_{split}.dat").read_text().splitlines():
            path, count = line.split()
            assert Path(path).match(f"out/{split}/steel-*_p0.h5")
            with h5py.File(path) as file:
                assert file.attrs["n_examples"] == len(file) == int(count)
                labels += [file[f"example_{n}/label"][()] for n in range(int(count))]
        assert (labels, record[f"{split}_hdf"]["total_written"]) == ([*indices], len(indices))
        found = Dataset(target / split).read(slice(None))["image"]
        np.testing.assert_array_equal(found, IMAGES[indices], strict=True)
    with pytest.raises(LonghaulError, match="out exists"):
        export_cerebras(target, datasets)
    with pytest.raises(LonghaulError, match="cannot be written to"):
        export_cerebras(target / "data_params.json" / "out", datasets)


def test_an_export_that_fails_leaves_nothing(tmp_path):
    ragged, cut = write(tmp_path / "a", {"x": [[1], []]}), write(tmp_path / "b", {"x": [1]})
    os.truncate(cut.files[0], 9)
    for dataset, message in ((ragged, "only dense"), (cut, "has 9 bytes"), ([1], "a list")):
        with pytest.raises(LonghaulError, match=message):
            export_cerebras(tmp_path / "out", {"train_input": dataset})
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]
