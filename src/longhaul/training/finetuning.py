"""Fine-tuning: loads pretrained weights into a model, and freezes layers.

A weight is left out only where the settings say so. Any other mismatch is an error.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.training.finetuning_settings import InitWeights
from longhaul.training.model import Model, Weights, running_statistics, trained_tensors
from longhaul.training.pretrained import read_weights

log = logging.getLogger(__name__)

NAMES_SHOWN = 4


@torch.no_grad()
def load_pretrained(model: Model, path: Path, label: str, choice: InitWeights | None) -> str:
    """Copies the file's weights into the model, and returns a digest of the learned ones.

    `label` is the setting that names the file, for errors.
    """
    choice = choice or InitWeights()
    weights, label = read_weights(path, label, choice.key), f"{label}: {path}"
    state = model.state_dict(keep_vars=True)
    weights = _renamed(_unwrapped(weights, state, choice), choice.rename or {}, label)
    names = list(dict.fromkeys([*state, *weights]))
    included = matching(names, choice.include or ["*"], f"{label}: init_weights.include")
    chosen = included - matching(names, choice.exclude or (), f"{label}: init_weights.exclude")
    offered = {name: values for name, values in weights.items() if name in chosen}

    # A model that calibrates its buffers measures them again, on the new samples.
    learned, calibrates = trained_tensors(model), type(model).calibrate is not Model.calibrate
    aliases = defaultdict(list)  # Tied weights have several names, and a file may have just one.
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)
    taken: Weights = {}
    missing = []
    for group in aliases.values():
        if calibrates and learned.keys().isdisjoint(group):
            continue
        if given := [name for name in group if name in offered]:
            _check_values({name: offered[name] for name in given}, state[group[0]], label)
            taken |= dict.fromkeys(group, offered[given[0]])
        elif chosen.issuperset(group):
            missing.append(group[0])
    # Files from before torch 0.4.1 have no such counter.
    required = [n for n in missing if n in learned and not n.endswith("num_batches_tracked")]
    _check_names([name for name in offered if name not in state], required, label)
    if not taken:
        raise LonghaulError(f"{label}: init_weights leaves nothing to load. Exclude less.")

    model.load_state_dict(taken, strict=False)
    log.info("Loaded %d of the model's %d tensors.", len(taken), len(state))
    if missing:
        log.warning("%s lacks the buffers %s, which keep their values.", label, _some(missing))
    digest = hashlib.sha256()
    for name, values in learned.items():
        if name in taken:
            if not values.isfinite().all():
                raise LonghaulError(
                    f"{label} has values in {name} that are not finite. Give other weights."
                )
            digest.update(values.numpy(force=True).tobytes())
    return digest.hexdigest()


def freeze(model: Model, patterns: Sequence[str], label: str) -> None:
    """Keeps the matching parameters, and the statistics of matching norm layers, as they are.

    The optimizer must be built afterwards, so that weight decay does not reach them either.
    """
    tensors = dict(model.named_parameters(remove_duplicate=False)) | running_statistics(model)
    frozen = matching(tensors, patterns, label)
    for name in frozen:
        tensors[name].requires_grad_(False)
    for prefix, module in model.named_modules():
        if f"{prefix}.running_mean".lstrip(".") in frozen:
            module.register_forward_pre_hook(_stay_in_eval_mode)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LonghaulError(f"{label} leaves no parameter to train. Freeze less.")


def matching(names: Collection[str], patterns: Iterable[str], label: str) -> set[str]:
    """The names that a pattern covers: `encoder` covers `encoder.0.bias`, and not `encoder2`."""
    found = set()
    for pattern in patterns:
        own = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not own:
            raise LonghaulError(
                f"{label} has {pattern}, which matches no weight. Their names begin with "
                f"{_beginnings(names)}."
            )
        found |= own
    return found


def _stay_in_eval_mode(module: torch.nn.Module, _: Any) -> None:
    """A hook, because each `model.train()` would undo a plain `eval()`."""
    module.training = False


def _unwrapped(weights: Weights, state: Collection[str], choice: InitWeights) -> Weights:
    """Without the prefixes that torch.compile and DistributedDataParallel add to every name."""
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        is_meant = any(f"{old}.".startswith(prefix) for old in choice.rename or ())
        if not is_meant and all(n.startswith(prefix) and n not in state for n in weights):
            weights = {name.removeprefix(prefix): values for name, values in weights.items()}
    return weights


def _renamed(weights: Weights, renames: Mapping[str, str], label: str) -> Weights:
    """Each name gets the longest prefix that fits, so the order of `renames` does not matter."""
    renamed, unused = {}, set(renames)
    for name, values in weights.items():
        fitting = [old for old in renames if not old or f"{name}.".startswith(f"{old}.")]
        if fitting:
            unused.discard(old := max(fitting, key=len))
            name = ".".join(filter(None, [renames[old], name[len(old) :].lstrip(".")]))
        if name in renamed:
            raise LonghaulError(
                f"{label}: init_weights.rename gives two weights the name {name}. Rename the "
                "other one too."
            )
        renamed[name] = values
    if unused:
        raise LonghaulError(
            f"{label}: init_weights.rename has {min(unused)}, which matches no weight in the "
            f"file. Their names begin with {_beginnings(weights)}."
        )
    return renamed


def _check_values(given: Weights, ours: torch.Tensor, label: str) -> None:
    """`given` holds the file's tensors for each name of one of the model's."""
    (first, values), *others = given.items()
    if values.shape != ours.shape:
        raise LonghaulError(
            f"{label} has {first} of shape {tuple(values.shape)}, and this model needs "
            f"{tuple(ours.shape)}. Use the model settings that the weights were made with, or "
            "list that layer in init_weights.exclude."
        )
    # A copy would drop an imaginary part, or take quantized integers for the weights themselves.
    is_quantized = isinstance(ours, torch.nn.Parameter) and values.itemsize == 1 < ours.itemsize
    is_plain = values.layout == torch.strided and not values.is_meta
    if is_quantized or not is_plain or not torch.can_cast(values.dtype, ours.dtype):
        raise LonghaulError(
            f"{label} has {first} as {values.dtype if is_plain else 'no dense tensor'}, and this "
            f"model needs {ours.dtype}. Convert the weights, and save them again."
        )
    for name, other in others:
        if not values.equal(other):
            raise LonghaulError(
                f"{label} has different values for {first} and {name}, which this model ties "
                "together. List one of them in init_weights.exclude."
            )


def _check_names(unexpected: Sequence[str], missing: Sequence[str], label: str) -> None:
    faults = [f"has {_some(unexpected)}, which this model lacks"] if unexpected else []
    faults += [f"lacks {_some(missing)}, which this model has"] if missing else []
    if not faults:
        return
    fix = "Use the model settings that the weights were made with"
    for name in unexpected[:1]:
        # As when Lightning saved the network as an attribute, or the model wraps a backbone.
        if ours := next((n for n in missing if name.endswith(f".{n}")), None):
            fix = f'Set init_weights.rename to {{{name.removesuffix(f".{ours}")}: ""}}'
        elif ours := next((n for n in missing if n.endswith(f".{name}")), None):
            fix = f'Set init_weights.rename to {{"": {ours.removesuffix(f".{name}")}}}'
    raise LonghaulError(
        f"{label} {', and '.join(faults)}. {fix}, or list those in init_weights.exclude."
    )


def _beginnings(names: Iterable[str]) -> str:
    return _some(list(dict.fromkeys(name.partition(".")[0] for name in names)), 3 * NAMES_SHOWN)


def _some(names: Sequence[str], shown: int = NAMES_SHOWN) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")
