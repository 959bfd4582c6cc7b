import numpy as np
import pytest

from longhaul.shards import write_manifest, write_shard


@pytest.fixture(params=[None, "gzip", "lzf", "zstd"])
def compression(request):
    return request.param


@pytest.fixture
def build(tmp_path):
    """Write shards 0.h5, 1.h5, ... of the given sizes in tmp_path, and return their samples."""

    def build(sizes=(5, 7), compression=None, width=3, **manifest):
        total = sum(sizes)
        values = np.random.default_rng(0).random((total, width), np.float32)
        samples = {"id": np.arange(total), "x": values}
        shards, start = [], 0
        for number, size in enumerate(sizes):
            batch = {name: array[start : start + size] for name, array in samples.items()}
            path = tmp_path / f"{number}.h5"
            shards.append(write_shard(path, [batch], size, compression=compression))
            start += size
        write_manifest(tmp_path, shards, **manifest)
        return samples

    return build
