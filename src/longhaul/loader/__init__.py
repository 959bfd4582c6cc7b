"""Batches of a dataset, in an order that can resume at any step."""

from longhaul.loader.batches import Loader

__all__ = ["Loader"]
