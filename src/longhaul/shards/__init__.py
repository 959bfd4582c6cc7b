"""Reads and writes datasets as folders of HDF5 shards with a manifest. See docs/shards.md."""

from longhaul.shards.cleanup import clean
from longhaul.shards.dataset import Dataset
from longhaul.shards.export import export_cerebras
from longhaul.shards.folder import write
from longhaul.shards.format import Field, Shard
from longhaul.shards.manifest import write_manifest
from longhaul.shards.ragged import Ragged, Sparse
from longhaul.shards.writer import write_shard

__all__ = [
    "Dataset",
    "Field",
    "Ragged",
    "Shard",
    "Sparse",
    "clean",
    "export_cerebras",
    "write",
    "write_manifest",
    "write_shard",
]
