"""Each loader's way to write samples, and to give shuffled batches of them as tensors.

It runs in the environment of peers.txt. Each is set up as its own documentation advises.
"""

import os
import sys
from functools import partial
from types import ModuleType

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
)


def _stay_offline(event, arguments):
    is_remote = event == "socket.connect" and isinstance(arguments[1], tuple)
    if is_remote or event == "socket.getaddrinfo":
        raise RuntimeError("A peer tried to use the network.")


sys.addaudithook(_stay_offline)
# Mosaic's sample datasets need a torchvision that was built for this very torch, and are not used.
for _name in ("streaming.vision", "streaming.text", "streaming.multimodal"):
    sys.modules[_name] = ModuleType(_name)

# ruff: noqa: E402
import datasets
import h5py
import litdata
import numpy as np
import streaming
import torch
import webdataset
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_convert

from benchmarks.epochs import DATA_BYTES, SHARDS
from longhaul.loader import Loader
from longhaul.shards import Dataset, write

SHARD_BYTES = DATA_BYTES // SHARDS


def _sample(columns, index):
    return {"image": columns["image"][index], "label": int(columns["label"][index])}


def _samples(columns):
    return map(partial(_sample, columns), range(len(columns["label"])))


def _workers(count):
    return {"num_workers": count, "persistent_workers": count > 0}


class Longhaul:
    name = "longhaul"

    def write(self, folder, columns):
        write(folder, columns, shards=SHARDS, progress=False)

    def loader(self, folder, batch, workers):
        return Loader(Dataset(folder), batch, shuffle=True, workers=workers, device="cpu")


class LitData:
    name = "litdata"

    def write(self, folder, columns):
        litdata.optimize(
            partial(_sample, columns),
            list(range(len(columns["label"]))),
            str(folder),
            chunk_bytes=SHARD_BYTES,
            num_workers=1,
            start_method="fork",
            verbose=False,
        )

    def loader(self, folder, batch, workers):
        samples = litdata.StreamingDataset(str(folder), shuffle=True)
        return litdata.StreamingDataLoader(samples, batch_size=batch, **_workers(workers))


class Mosaic:
    name = "mosaicml-streaming"

    def write(self, folder, columns):
        _, height, width = columns["image"].shape
        kinds = {"image": f"ndarray:float32:{height},{width}", "label": "int"}
        with streaming.MDSWriter(out=str(folder), columns=kinds, size_limit=SHARD_BYTES) as writer:
            for sample in _samples(columns):
                writer.write(sample)

    def loader(self, folder, batch, workers):
        samples = streaming.StreamingDataset(local=str(folder), shuffle=True, batch_size=batch)
        return DataLoader(samples, batch, **_workers(workers))


class WebDataset:
    """With raw bytes, which decode faster than .npy."""

    name = "webdataset"

    def write(self, folder, columns):
        folder.mkdir()
        pattern = str(folder / "%04d.tar")
        with webdataset.ShardWriter(pattern, maxsize=SHARD_BYTES, verbose=0) as writer:
            for each in _samples(columns):
                label, image = each["label"], each["image"].tobytes()
                writer.write({"__key__": f"{label:07d}", "bin": image, "cls": label})

    def loader(self, folder, batch, workers):
        def decoded(sample):
            values = np.frombuffer(sample["bin"], np.float32)
            return {
                "image": values.reshape(int(len(values) ** 0.5), -1),
                "label": int(sample["cls"]),
            }

        files = sorted(map(str, folder.glob("*.tar")))
        samples = webdataset.WebDataset(files, shardshuffle=len(files)).shuffle(4 * batch)
        batches = samples.map(decoded).batched(batch, collation_fn=torch.utils.data.default_collate)
        return webdataset.WebLoader(batches, batch_size=None, **_workers(workers))


class HuggingFace:
    """With a batch's indices in one call, which is faster than collating its samples."""

    name = "Hugging Face datasets"

    def write(self, folder, columns):
        image = datasets.Array2D(columns["image"].shape[1:], "float32")
        features = datasets.Features({"image": image, "label": datasets.Value("int64")})
        table = datasets.Dataset.from_dict(columns, features)
        table.save_to_disk(folder, num_shards=SHARDS)

    def loader(self, folder, batch, workers):
        samples = datasets.load_from_disk(folder).with_format("torch")
        order = BatchSampler(RandomSampler(samples), batch, drop_last=False)
        return DataLoader(samples, None, sampler=order, **_workers(workers))


class FlatHuggingFace:
    """Frames as flat lists, read as NumPy. It is much faster than its own Array2D."""

    name = "Hugging Face datasets, flat"

    def write(self, folder, columns):
        flat = columns["image"].reshape(len(columns["label"]), -1)
        image = datasets.List(datasets.Value("float32"), length=flat.shape[1])
        features = datasets.Features({"image": image, "label": datasets.Value("int64")})
        table = datasets.Dataset.from_dict(columns | {"image": flat}, features)
        table.save_to_disk(folder, num_shards=SHARDS)

    def loader(self, folder, batch, workers):
        def square(rows):
            side = int(rows["image"].shape[1] ** 0.5)
            return default_convert(rows | {"image": rows["image"].reshape(-1, side, side)})

        samples = datasets.load_from_disk(folder).with_format("numpy")
        order = BatchSampler(RandomSampler(samples), batch, drop_last=False)
        return DataLoader(samples, None, sampler=order, collate_fn=square, **_workers(workers))


class PerExample:
    """An HDF5 group for each example. Each worker opens a file once."""

    name = "h5py per example"

    def write(self, folder, columns):
        folder.mkdir()
        for number, rows in enumerate(columns["label"].reshape(SHARDS, -1)):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file.attrs["n_examples"] = len(rows)
                for place, row in enumerate(rows):
                    file.create_group(f"example_{place}").update(_sample(columns, row))

    def loader(self, folder, batch, workers):
        return DataLoader(_Examples(folder), batch, shuffle=True, **_workers(workers))


class _Examples:
    def __init__(self, folder):
        self._folder, self._files = folder, {}
        with h5py.File(folder / "0.h5") as file:
            self._each = int(file.attrs["n_examples"])

    def __len__(self):
        return SHARDS * self._each

    def __getitem__(self, index):
        number, place = divmod(index, self._each)
        if number not in self._files:
            self._files[number] = h5py.File(self._folder / f"{number}.h5")
        example = self._files[number][f"example_{place}"]
        return {"image": example["image"][()], "label": example["label"][()]}


OURS = Longhaul()
PEERS = [LitData(), Mosaic(), WebDataset(), HuggingFace(), FlatHuggingFace(), PerExample()]
