"""From a trained module of the user's to its outputs, scores and a figure."""

import logging
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.own.figure import Comparison, Example, draw
from longhaul.models.own.held_out import Cutter, from_reference, lacks_labels, unseen_pixels
from longhaul.models.own.losses import paired
from longhaul.models.own.network import OwnNetwork
from longhaul.models.own.scoring import comparable, finite, sample_sums, summary
from longhaul.models.ptychonn.leakage import NOTHING_HELD_OUT
from longhaul.models.request import FIGURE, METRICS, PREDICTIONS, Request
from longhaul.models.settings import InferSettings
from longhaul.models.sweeps import Arrays, Computed
from longhaul.prepare.samples import LABELS, MEMBER, POSITIONS
from longhaul.prepare.segmentation import member_names
from longhaul.report.pairs import Pairs, keep_pairs
from longhaul.shards import Dataset
from longhaul.store.versions import stamp
from longhaul.training.learner import reseed

log = logging.getLogger(__name__)

VERSION = 1
# What a sweep keeps of each sample. All but the loss are followed by a name.
OUTPUT, SUMS, NUMBERS, LOSS = "output.", "sums.", "numbers.", "loss"
FEW_NUMBERS = 4


def infer(request: Request[InferSettings]) -> list[Path]:
    """Write the results into the request's folder, and return their paths."""
    assert isinstance(request.network, OwnNetwork)
    (split, samples), *spare = request.to_score
    fields, cut, lack = (*request.network.inputs, *request.network.targets), None, "no test split"
    if split == "test" and lacks_labels(samples, fields):
        cut = from_reference(request, fields)
        if not cut:
            split, samples = spare[0]
            lack = "no labels for its held-out frames in the form that was learned"
    unseen = unseen_pixels(request, samples) if split == "test" else None
    run = _Run(request, request.network, samples, cut, unseen)
    count, batch_size = len(run.samples), request.settings.batch_size
    computed = request.sweeps.compute("samples", count, batch_size, run.on_batch)

    names = (PREDICTIONS, METRICS, FIGURE)
    predictions, metrics_file, figure = paths = [request.folder / name for name in names]
    with request.hdf5(predictions) as file:
        kept, are_finite = _store(file, run, computed)
        keep_pairs(file, count, lambda row: _values(run.example(row, "", computed)))

    first = run.example(0, "", computed)
    scores = {"loss": finite(kept[LOSS].mean())} if LOSS in kept else {}
    for name, pair in first.comparisons.items():
        prefix = f"{name}_" * (len(run.targets) > 1)
        scores |= {prefix + k: v for k, v in summary(kept[SUMS + name], pair.is_classes).items()}
    doubts = ["some outputs are NaN or infinite"] * (not are_finite)
    if split in ("val", "train"):
        doubts.append(f"it has {lack}, so the scores are on {split}, and flatter the model")
    if SUMS + LABELS in kept and not kept[SUMS + LABELS][:, -1].any():
        doubts.append(NOTHING_HELD_OUT)
    warnings = request.warned(doubts)
    record = scores | {"samples": count, "split": split, "warnings": warnings}
    durable.write_json(metrics_file, record | stamp("metrics", VERSION), request.guard)
    shown = [f"{name} {value:.4g}" for name, value in scores.items() if value is not None]
    caption = ", ".join([f"{count:,} sample{'s' * (count > 1)} ({split})", *shown])
    log.info("%s.", caption)

    examples = [run.example(row, rank, computed) for row, rank in _shown(kept, count).items()]
    with durable.replacing(figure, request.guard) as aside:
        draw(aside, caption, examples, _numbers(kept, first))
    return paths


class _Run:
    def __init__(
        self,
        request: Request[InferSettings],
        network: OwnNetwork,
        samples: Dataset,
        cut: Cutter | None,
        unseen: Cutter | None,
    ) -> None:
        self._cut, self._unseen = cut, unseen
        self._request, self._network, self.samples = request, network, samples
        is_scored = all(name in samples.fields for name in network.targets)
        self.targets = network.targets if is_scored else ()
        self._fields = list(dict.fromkeys((*network.inputs, *self.targets)))
        for name in network.inputs:
            if name not in samples.fields:
                raise LonghaulError(
                    f"datasets.{request.dataset} has no field {name}, which "
                    f"experiments.{request.experiment} was trained on. Add it."
                )

    def _read(self, rows: slice) -> Arrays:
        stored = self.samples.read(rows, self._fields)
        if self._cut:
            stored[LABELS] = self._cut(self.samples.read(rows, [POSITIONS])[POSITIONS])
        return stored

    @torch.no_grad()
    def on_batch(self, rows: slice) -> Arrays:
        network, device, count = self._network, self._request.device, rows.stop - rows.start
        stored = self._read(rows)
        batch = {name: torch.from_numpy(values).to(device) for name, values in stored.items()}
        targets = network.targets_in(batch) if self.targets else {}
        reseed(device, rows.start)
        output = network(*(batch[name] for name in network.inputs))
        outputs = {n: _as_array(t) for n, t in network.outputs_of(output, count).items()}
        arrays = {OUTPUT + name: values for name, values in outputs.items()}
        if targets:
            arrays[LOSS] = np.full(count, float(network.loss_of(output, targets)))
        compared, others = self._compared(outputs, {n: _as_array(t) for n, t in targets.items()})
        for name, pair in compared.items():
            counted = None
            if self._unseen and name == LABELS:
                counted = self._unseen(self.samples.read(rows, [POSITIONS])[POSITIONS])
            arrays[SUMS + name] = sample_sums(pair.found, pair.truth, pair.is_classes, counted)
            if pair.truth[0].size <= FEW_NUMBERS:
                arrays[NUMBERS + name] = np.stack([pair.found, pair.truth], 1).reshape(count, 2, -1)
        few = {name: each for name, each in others.items() if each[0].size == 1}
        return arrays | {NUMBERS + name: each.reshape(count, 1, 1) for name, each in few.items()}

    def example(self, row: int, rank: str, computed: Computed) -> Example:
        rows = slice(row, row + 1)
        stored = self._read(rows)
        tensors = {name: torch.from_numpy(values) for name, values in stored.items()}
        targets = self._network.targets_in(tensors) if self.targets else {}
        compared, others = self._compared(
            _named(OUTPUT, computed.read(rows)), {n: t.numpy() for n, t in targets.items()}
        )
        title = f"sample {self.samples.indices[row]}"
        if MEMBER in self.samples.fields:
            (title,) = member_names(self.samples.read(rows, [MEMBER]))
        for name, pair in compared.items():
            if pair.truth.size == 1:
                title += f", {name} {pair.truth.item():.4g}, predicted {pair.found.item():.4g}"
        others |= {name: stored[name] for name in self.targets if name not in compared}
        inputs = {name: stored[name] for name in self._network.inputs}
        return Example(f"{title}{rank}", inputs | others, compared)

    def _compared(self, outputs: Arrays, targets: Arrays) -> tuple[dict[str, Comparison], Any]:
        """Each target that has an output like it, and the other outputs."""
        compared, others = {}, dict(outputs)
        for target, output in paired(outputs, tuple(targets)).items():
            if pair := comparable(outputs[output], targets[target], self._network.settings.loss):
                compared[target] = Comparison(*pair)
                del others[output]
        return compared, others


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    # A copy, since a module may write its next output into the same memory.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()


def _named(prefix: str, arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {n.removeprefix(prefix): values for n, values in arrays.items() if n.startswith(prefix)}


def _store(file: h5py.File, run: _Run, computed: Computed) -> tuple[Arrays, bool]:
    """Write the outputs. Gives all else that the sweep has, and whether they are finite."""
    file.attrs.update(stamp("predictions", VERSION))
    file["index"] = run.samples.indices
    if MEMBER in run.samples.fields:
        names = member_names(run.samples.read(slice(None), [MEMBER]))
        file["name"] = np.array(names, h5py.string_dtype())
    taken, are_finite = set(file), True
    kept: dict[str, list[NDArray[Any]]] = {}
    for rows, piece in computed.pieces():
        for name, values in _named(OUTPUT, piece).items():
            name, shape = f"output_{name}" if name in taken else name, values.shape[1:]
            if name not in file:
                file.create_dataset(name, (len(computed), *shape), values.dtype)
            file[name][rows] = values
            are_finite &= bool(np.isfinite(values).all())
        for name, values in piece.items():
            if not name.startswith(OUTPUT):
                kept.setdefault(name, []).append(values)
    return {name: np.concatenate(pieces) for name, pieces in kept.items()}, are_finite


def _values(example: Example) -> Pairs:
    return {n: (c.found, c.truth) for n, c in example.comparisons.items() if not c.is_classes}


def _shown(kept: Arrays, count: int) -> dict[int, str]:
    """The rows to draw, each with the end of its title."""
    errors = [sums[:, 0].real for sums in _named(SUMS, kept).values()]
    if not errors or count == 1:
        return dict.fromkeys((0, count // 2, count - 1), "")
    order = np.argsort(np.sum(errors, axis=0), kind="stable").tolist()
    places = {0: "best", count // 2: "median", count - 1: "worst"}
    return {order[place]: f": the {rank}" for place, rank in places.items()}


def _numbers(kept: Arrays, first: Example) -> dict[str, Comparison | NDArray[Any]]:
    numbers: dict[str, Comparison | NDArray[Any]] = {}
    for name, values in _named(NUMBERS, kept).items():
        for place in range(values.shape[2]):
            title, sides = name + f"[{place}]" * (values.shape[2] > 1), values[:, :, place].T
            numbers[title] = (
                Comparison(sides[0], sides[1], first.comparisons[name].is_classes)
                if len(sides) == 2
                else sides[0]
            )
    return numbers
