"""Inference with a user's model: writes its outputs, its scores and a figure."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.custom.figure import Comparison, Example, draw
from longhaul.models.custom.losses import Tensors, described, named_outputs, paired
from longhaul.models.custom.network import CustomModel
from longhaul.models.custom.scoring import (
    Correlation,
    comparable,
    finite,
    ragged_errors,
    sample_errors,
    summary,
)
from longhaul.models.hooks import ByPosition
from longhaul.models.request import (
    FIGURE,
    METRICS,
    NOTHING_HELD_OUT,
    PREDICTIONS,
    Request,
    lacks_labels,
)
from longhaul.models.resumable_batches import SIZES, Arrays, Computed
from longhaul.models.settings import InferSettings
from longhaul.prepare.samples import LABELS, MEMBER, POSITIONS
from longhaul.prepare.segmentation import member_names
from longhaul.report.pairs import Pairs, keep_pairs
from longhaul.shards import Dataset
from longhaul.shards.ragged import offsets_of
from longhaul.store.versions import stamp
from longhaul.training.seeding import reseed

log = logging.getLogger(__name__)

VERSION = 1
# The arrays that are saved for each batch. All but the loss are prefixes of a name.
OUTPUT, SUMS, NUMBERS, LOSS = "output.", "sums.", "numbers.", "loss"
TARGET_LOSS = "loss."
FEW_NUMBERS = 4
# The batch sizes that are tried, to tell an output for each node from one for each sample.
TRIAL_SIZES = (1, 2, 8)


def infer(request: Request[InferSettings]) -> list[Path]:
    """Write the results into the request's folder, and return their paths."""
    assert isinstance(request.network, CustomModel)
    (split, samples), *spare = request.to_score
    fields, cut, lack = request.network.fields, None, "no test split"
    if split == "test" and lacks_labels(samples, fields):
        cut = request.held_out_labels(fields)
        if not cut:
            split, samples = spare[0]
            lack = "no labels for its held-out frames in the form that was learned"
    unseen = request.unseen_pixels(samples) if split == "test" else None
    run = _Run(request, request.network, samples, cut, unseen)
    count, batch_size = len(run.samples), request.settings.batch_size
    computed = request.batches.compute("outputs", count, batch_size, run.on_batch)

    names = (PREDICTIONS, METRICS, FIGURE)
    predictions, metrics_file, figure = paths = [request.folder / name for name in names]
    with request.hdf5(predictions) as file:
        kept, are_finite = _store(file, run, computed)
        if not request.network.collator.axes:
            keep_pairs(file, count, lambda row: _values(run.example(row, "", computed)))

    first = run.example(0, "", computed)
    scores = {"loss": finite(kept[LOSS].mean())} if LOSS in kept else {}
    if by_target := _named(TARGET_LOSS, kept).values():
        with np.errstate(invalid="ignore"):
            scores["loss"] = finite(sum(each[:, 0].sum() / each[:, 1].sum() for each in by_target))
    correlations = {n: Correlation() for n, c in first.comparisons.items() if not c.is_classes}
    for start in range(0, count, batch_size) if correlations else ():
        request.batches.stop_if_told()
        run.correlate(slice(start, min(start + batch_size, count)), computed, correlations)
    for name, pair in first.comparisons.items():
        prefix = f"{name}_" * (len(run.targets) > 1)
        scores |= {prefix + k: v for k, v in summary(kept[SUMS + name], pair.is_classes).items()}
        if name in correlations:
            scores[f"{prefix}correlation"] = correlations[name].compute()
    problems = ["some outputs are NaN or infinite"] * (not are_finite)
    if split in ("val", "train"):
        problems.append(f"it has {lack}, so the scores are on {split}, and flatter the model")
    if SUMS + LABELS in kept and not kept[SUMS + LABELS][:, -1].any():
        problems.append(NOTHING_HELD_OUT)
    warnings = request.warned(problems)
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
        network: CustomModel,
        samples: Dataset,
        cut: ByPosition | None,
        unseen: ByPosition | None,
    ) -> None:
        self._cut, self._unseen = cut, unseen
        self._request, self._network, self.samples = request, network, samples
        is_scored = all(name in samples.fields for name in network.targets)
        self.targets = network.targets if is_scored else ()
        unscored = set(network.targets) - {
            *self.targets,
            *network.inputs,
            *network.collator.nodes.values(),
        }
        self._collator, self._fields = (
            network.collator,
            [f for f in network.fields if f not in unscored],
        )
        for name in self._fields:
            if name not in samples.fields:
                raise LonghaulError(
                    f"datasets.{request.dataset} has no field {name}, which "
                    f"experiments.{request.experiment} was trained on. Add it."
                )

        self._rows_like = self._find_ragged_outputs() if self._collator.axes else {}
        self.has_ragged_outputs = any(self._rows_like.values())

    @torch.no_grad()
    def _find_ragged_outputs(self) -> dict[str, str | None]:
        """By output, the ragged field that it has as many rows as; None if one for each sample."""
        network, fitting = self._network, dict[str, list[str | None]]()
        for count in sorted({min(size, len(self.samples)) for size in TRIAL_SIZES}):
            stored = self._read(slice(0, count))
            batch = self._collator.tensors(stored, self._request.device)
            rows = {None: count} | {f: s.sum() for f, s in self._collator.sizes(stored).items()}
            output = network(*(batch[name] for name in network.inputs))
            for name, values in named_outputs(output, network.settings.name).items():
                choices = fitting.get(name, rows)
                fitting[name] = [each for each in choices if values.shape[:1] == (rows[each],)]
        targets = {output: name for name, output in paired(fitting, self.targets).items()}
        return {
            name: targets[name] if targets.get(name, "") in choices else choices[0]
            for name, choices in fitting.items()
            if choices
        }

    def _read(self, rows: slice, fields: Sequence[str] = ()) -> Arrays:
        stored = self.samples.read(rows, fields or self._fields)
        if self._cut:
            stored[LABELS] = self._cut(self.samples.read(rows, [POSITIONS])[POSITIONS])
        return stored

    @torch.no_grad()
    def on_batch(self, rows: slice) -> Arrays:
        network, device, count = self._network, self._request.device, rows.stop - rows.start
        stored = self._read(rows)
        batch, sizes = self._collator.tensors(stored, device), self._collator.sizes(stored)
        targets = network.targets_in(batch) if self.targets else {}
        reseed(device, rows.start)
        output = network(*(batch[name].clone() for name in network.inputs))
        outputs = {n: _as_array(t) for n, t in self._outputs_of(output, count, sizes).items()}
        arrays = {OUTPUT + name: values for name, values in outputs.items()}
        ragged = {name: sizes[field] for name, field in self._rows_like.items() if field}
        arrays |= {SIZES + OUTPUT + name: each for name, each in ragged.items()}
        if sizes.keys() & targets and not network.settings.scores_by_batch:
            arrays |= self._losses_by_target(output, targets, count, sizes)
        elif (loss := network.test_loss(output, targets, batch)) is not None:
            arrays[LOSS] = np.full(count, float(loss))
        compared, others = self._compared(outputs, {n: _as_array(t) for n, t in targets.items()})
        for name, pair in compared.items():
            if name in sizes:
                arrays[SUMS + name] = ragged_errors(
                    pair.found, pair.truth, pair.is_classes, sizes[name]
                )
                continue
            counted = self._counted(name, rows)
            arrays[SUMS + name] = sample_errors(pair.found, pair.truth, pair.is_classes, counted)
            if pair.truth[0].size <= FEW_NUMBERS:
                arrays[NUMBERS + name] = np.stack([pair.found, pair.truth], 1).reshape(count, 2, -1)
        few = {
            name: each for name, each in others.items() if name not in ragged and each[0].size == 1
        }
        return arrays | {NUMBERS + name: each.reshape(count, 1, 1) for name, each in few.items()}

    def _outputs_of(self, output: Any, count: int, sizes: Arrays) -> Tensors:
        model = self._network.settings.name
        if not sizes:
            return self._network.outputs_of(output, count)
        outputs = named_outputs(output, model)
        for name, field in self._rows_like.items():
            rows = sizes[field].sum() if field else count
            if name not in outputs or outputs[name].shape[:1] != (rows,):
                raise LonghaulError(
                    f"{model} returned {described(output)} for {count} samples. Its {name} had a "
                    f"row for each {f'row of {field}' if field else 'sample'} in the first "
                    "batches: keep that so in all."
                )
        return {name: outputs[name] for name in self._rows_like}

    def _losses_by_target(self, output: Any, targets: Tensors, count: int, sizes: Arrays) -> Arrays:
        """(samples, 2): weighted losses and their weights, so that the batch size has no effect."""
        outputs, found = named_outputs(output, self._network.settings.name), {}
        for name, own in paired(outputs, tuple(targets)).items():
            weights = sizes.get(name, np.ones(count))
            loss = self._network.loss_of({own: outputs[own]}, {name: targets[name]})
            found[TARGET_LOSS + name] = np.stack(
                [np.where(weights, float(loss) * weights, 0), weights], 1
            )
        return found

    def correlate(
        self, rows: slice, computed: Computed, correlations: Mapping[str, Correlation]
    ) -> None:
        fields = self._fields if self._collator.axes else self.targets
        compared, _ = self._compare_stored(self._read(rows, fields), computed.read(rows))
        for name, correlation in correlations.items():
            pair = compared[name]
            if len(pair.truth):
                correlation.update(pair.found, pair.truth, self._counted(name, rows))

    def example(self, row: int, rank: str, computed: Computed) -> Example:
        rows = slice(row, row + 1)
        stored = self._read(rows)
        compared, others = self._compare_stored(stored, computed.read(rows))
        title = f"sample {self.samples.indices[row]}"
        if MEMBER in self.samples.fields:
            (title,) = member_names(self.samples.read(rows, [MEMBER]))
        for name, pair in compared.items():
            if pair.truth.size == 1:
                title += f", {name} {pair.truth.item():.4g}, predicted {pair.found.item():.4g}"
        values = {name: np.asarray(each[0])[None] for name, each in stored.items()}
        others |= {name: values[name] for name in self.targets if name not in compared}
        drawn = (n for n in self._network.inputs if n in values and n not in self._collator.nodes)
        return Example(f"{title}{rank}", {name: values[name] for name in drawn} | others, compared)

    def _counted(self, target: str, rows: slice) -> NDArray[Any] | None:
        """Which values are scored, if not all: of a scan's labels, those unseen in training."""
        if not self._unseen or target != LABELS:
            return None
        return self._unseen(self.samples.read(rows, [POSITIONS])[POSITIONS])

    def _compare_stored(self, stored: Arrays, saved: Arrays) -> tuple[dict[str, Comparison], Any]:
        tensors = self._collator.tensors(stored, "cpu")
        targets = self._network.targets_in(tensors) if self.targets else {}
        return self._compared(_named(OUTPUT, saved), {n: t.numpy() for n, t in targets.items()})

    def _compared(self, outputs: Arrays, targets: Arrays) -> tuple[dict[str, Comparison], Any]:
        """Each target that has an output like it, and the other outputs."""
        compared, others = {}, dict(outputs)
        for target, output in paired(outputs, tuple(targets)).items():
            if bool(self._rows_like.get(output)) != (target in self._collator.axes):
                continue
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
    """Writes the outputs. Returns the other saved arrays, and whether all outputs are finite."""
    file.attrs.update(stamp("predictions", VERSION))
    file["index"] = run.samples.indices
    if MEMBER in run.samples.fields:
        names = member_names(run.samples.read(slice(None), [MEMBER]))
        file["name"] = np.array(names, h5py.string_dtype())
    taken, are_finite = {*file, *["ptr"] * run.has_ragged_outputs}, True
    kept: dict[str, list[NDArray[Any]]] = {}
    starts = _output_starts(computed) if run.has_ragged_outputs else {}
    for rows, piece in computed.pieces():
        for output, values in _named(OUTPUT, piece).items():
            name, ptr = f"output_{output}" if output in taken else output, starts.get(output)
            if name not in file:
                total = len(computed) if ptr is None else ptr[-1]
                file.create_dataset(name, (total, *values.shape[1:]), values.dtype)
                if ptr is not None:
                    file[f"ptr/{name}"] = ptr
            file[name][rows if ptr is None else slice(ptr[rows.start], ptr[rows.stop])] = values
            are_finite &= bool(np.isfinite(values).all())
        for name, values in piece.items():
            if not name.startswith(OUTPUT):
                kept.setdefault(name, []).append(values)
    return {name: np.concatenate(pieces) for name, pieces in kept.items()}, are_finite


def _output_starts(computed: Computed) -> Arrays:
    """By ragged output, each sample's first row, and then the number of rows."""
    pieces = [_named(SIZES + OUTPUT, piece) for _, piece in computed.pieces()]
    return {name: offsets_of(np.concatenate([each[name] for each in pieces])) for name in pieces[0]}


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
