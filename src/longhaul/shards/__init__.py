"""Datasets as folders of plain HDF5 files under a manifest. docs/shards.md has the format."""

from longhaul.shards.dataset import Dataset
from longhaul.shards.format import Field, Shard
from longhaul.shards.manifest import write_manifest
from longhaul.shards.writer import write_shard

__all__ = ["Dataset", "Field", "Shard", "write_manifest", "write_shard"]
