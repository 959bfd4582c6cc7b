"""Reads a state dict from a file made elsewhere. Reading runs none of the file's code."""

from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from longhaul.errors import LonghaulError
from longhaul.store.versions import unstamp
from longhaul.training.model import FILE_KIND, FILE_VERSION, Weights
from longhaul.training.tensors import load_tensors

# How deep in a checkpoint's nested dicts a state dict is looked for.
MAX_DEPTH = 3


def read_weights(path: Path, label: str, key: str | None = None) -> Weights:
    """From safetensors, a longhaul model, a state dict, or a checkpoint that holds one.

    `label` is the setting that names the file. `key` is the state dict's dotted place in it.
    """
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
    stored = _load_safetensors(path) if is_safetensors else _load_pickle(path)
    if isinstance(stored, dict) and stored.get("format") == f"longhaul-{FILE_KIND}":
        stored = unstamp(stored, FILE_KIND, FILE_VERSION, path).get("weights")
    found = dict(_state_dicts(stored, ()))
    if not found:
        raise LonghaulError(
            f"{label}: {path} is damaged, or holds something other than weights. Give a longhaul "
            "model.pt, a safetensors file, or a file made by torch.save(model.state_dict(), path)."
        )
    if key in found or (key is None and len(found) == 1):
        return found[key or next(iter(found))]
    if "" in found:
        raise LonghaulError(f"{label}: {path} is a plain state dict. Remove init_weights.key.")
    fault = f"has no state dict under {key}" if key else "holds several state dicts"
    raise LonghaulError(f"{label}: {path} {fault}. Set init_weights.key to {' or '.join(found)}.")


def _load_safetensors(path: Path) -> Weights | None:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (safetensors.SafetensorError, KeyError):  # KeyError: a dtype that torch lacks
        return None


def _load_pickle(path: Path) -> Any:
    """Checkpoints often hold objects beside the weights, such as an `argparse.Namespace`.

    `weights_only` would refuse the whole file for them. So each class or function that the file
    names is replaced by a placeholder, and is never imported or called.
    """
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # torch's old format, or damage, for which it raises almost anything
        names = []
    with torch.serialization.safe_globals([(_placeholder_for(name), name) for name in names]):
        return load_tensors(path)


def _placeholder_for(name: str) -> Any:
    class Placeholder:
        def __new__(cls, *_: Any) -> Any:
            # Torch's unpickler sets items only in its own three kinds of dict.
            return OrderedDict() if "dict" in name.lower() else super().__new__(cls)

        def __setstate__(self, _: Any) -> None:
            pass

    return Placeholder


def _state_dicts(stored: Any, place: tuple[str, ...]) -> Iterator[tuple[str, Weights]]:
    """Each with its dotted place. An optimizer's state has integer keys, and so is passed over."""
    if not isinstance(stored, dict) or not all(isinstance(name, str) for name in stored):
        return
    if all(isinstance(values, torch.Tensor) for values in stored.values()):
        if any(values.ndim for values in stored.values()):  # Scalars alone are a log of metrics.
            yield ".".join(place), stored
    elif len(place) < MAX_DEPTH:
        for name, inner in stored.items():
            yield from _state_dicts(inner, (*place, name))
