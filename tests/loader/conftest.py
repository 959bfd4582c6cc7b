import numpy as np
import pytest
from scipy import sparse

from longhaul.shards import write, write_manifest, write_shard


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """30 samples, in shards of uneven sizes."""
    folder = tmp_path_factory.mktemp("dataset")
    parts = np.split(np.arange(30), [3, 19])
    shards = [
        write_shard(folder / f"{p[0]}.h5", [{"id": p, "x": p / 2}], len(p), compression=codec)
        for p, codec in zip(parts, [None, "gzip", "lzf"], strict=True)
    ]
    splits = {"ten": np.arange(10), "odd": np.arange(29, 0, -2), "none": np.arange(0)}
    write_manifest(folder, shards, splits=splits)
    return folder


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """Graph n has n + 1 nodes."""
    samples = [
        {
            "id": n,
            "name": f"graph {n}",
            "nodes": np.full((n + 1, 2), n + 1, "f4"),
            "bonds": sparse.coo_array(np.eye(n + 1, k=1, dtype="f4")),
        }
        for n in range(7)
    ]
    return write(tmp_path_factory.mktemp("graphs") / "all", samples, shards=2, progress=False)
