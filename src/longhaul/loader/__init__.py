"""Loads a dataset in batches, in an order that can resume at any step. See docs/loader.md."""

from typing import TYPE_CHECKING, Any

from longhaul.loader import transforms
from longhaul.loader.batches import Loader
from longhaul.loader.crops import Crops
from longhaul.loader.node_copies import node_copy
from longhaul.loader.preloading import preload

if TYPE_CHECKING:
    from longhaul.loader.tensors import TorchDataset as TorchDataset

# Without TorchDataset, so that `import *` needs no torch.
__all__ = ["Crops", "Loader", "node_copy", "preload", "transforms"]


def __getattr__(name: str) -> Any:
    if name != "TorchDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from longhaul.loader.tensors import TorchDataset

    return TorchDataset
