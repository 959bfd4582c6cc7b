"""Batches ragged fields for a user's model, by concatenating the samples as PyTorch Geometric does.

The loader delivers a ragged field as a list of tensors, so that a batch can be cut into
micro-batches like any other. Each micro-batch is concatenated just before the forward pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.graphs import EDGES, NODES, may_be_edges, node_offsets
from longhaul.models.custom.settings import OWNER, CustomModelSettings, stored_field
from longhaul.prepare.ragged import batched, is_dense, varying_axes
from longhaul.prepare.step import describe
from longhaul.shards import Ragged
from longhaul.shards.ragged import offsets_of


class Collator:
    def __init__(
        self,
        settings: CustomModelSettings,
        names: Sequence[str],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`names` are the model's inputs and targets, such as `z` or the derived `z_owner`."""
        self._model, self._stated = settings.name, settings.node_indices or {}
        self._shapes = shapes
        self._sources = {name: stored_field(name, shapes) for name in names}
        # By ragged field, the axis that is concatenated.
        self.axes = {f: axis for f in self._sources.values() for axis in varying_axes(shapes[f])}
        usual = next((name for name in NODES if varying_axes(shapes.get(name)) == (0,)), False)
        nodes = {f: usual for f in self.axes if EDGES.fullmatch(f)} | self._stated
        # By field of node indices, the field whose rows they count.
        self.nodes = {f: of for f, of in nodes.items() if isinstance(of, str) and f in self.axes}
        self.fields = tuple(dict.fromkeys((*self._sources.values(), *self.nodes.values())))

    def keeps_integers(self, name: str) -> bool:
        """Ragged inputs are often indices. Any other input becomes float32."""
        return self._sources[name] in self.axes

    def check(self, batch: Mapping[str, Any], _: object = None) -> dict[str, Any]:
        """A loader transform, since looking at the values on a GPU would stall the step."""
        batch = {field: self._in_trained_form(batch, field) for field in batch}
        for field in (name for name in self.axes if name in batch):
            is_integer = batch[field].values.dtype.kind in "iu"
            if field in self.nodes and is_integer:
                try:
                    node_offsets(batch, field, self.nodes[field])
                except LonghaulError as error:
                    raise LonghaulError(str(error).replace("Concatenate", self._model)) from None
            elif field in self.nodes:
                raise LonghaulError(f"{field} has node indices that are not integers. Cast them.")
            elif is_integer and field not in self._stated and may_be_edges(batch, field):
                raise LonghaulError(
                    f"{field} may hold node indices, which are shifted when graphs are batched. "
                    f"Set model.node_indices to {{{field}: NAME}}, with the field that has a row "
                    f"for each node, or else to {{{field}: false}}."
                )
        return batch

    def _in_trained_form(self, batch: Mapping[str, Any], field: str) -> Any:
        values, axes = batch[field], varying_axes(self._shapes[field])
        if is_dense(batch, field):
            # A further dataset's samples may all have one size.
            return batched(list(values), axes) if axes else values
        if not isinstance(values, Ragged):
            raise LonghaulError(
                f"{field} is text or sparse, which {self._model} cannot take. Convert it to "
                "arrays in a Python step."
            )
        if varying_axes(values.field_shape) != axes:
            raise LonghaulError(
                f"{field} is {describe(values.field_shape or ())}, and {self._model} was trained "
                f"on {describe(self._shapes[field])}. Give the samples that shape."
            )
        return values

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The fields that the batch has, concatenated, and those that are derived from them."""
        if not self.axes:
            return dict(batch)
        collated: dict[str, torch.Tensor] = {}
        for name, field in self._sources.items():
            if field not in batch or field not in self.axes:
                collated |= {name: batch[name]} if name in batch else {}
                continue
            samples, axis = batch[field], self.axes[field]
            sizes = np.array([each.shape[axis] for each in samples], np.int64)
            if name != field:
                owners = np.repeat(np.arange(len(sizes)), sizes)
                derived = owners if name == field + OWNER else offsets_of(sizes)
                collated[name] = _beside(samples[0], derived)
                continue
            collated[name] = values = torch.cat(samples, axis)
            if field in self.nodes:
                starts = offsets_of([len(each) for each in batch[self.nodes[field]]])[:-1]
                shifts = np.repeat(starts, sizes).reshape(-1, *[1] * (values.ndim - axis - 1))
                collated[name] = values.long() + _beside(values, shifts)
        return collated

    def sizes(self, stored: Mapping[str, Any]) -> dict[str, NDArray[np.int64]]:
        """For each ragged field in what `Dataset.read` returned, the samples' varying sizes."""
        ragged = {f: self._in_trained_form(stored, f) for f in self.axes if f in stored}
        return {field: values.shapes[:, self.axes[field]] for field, values in ragged.items()}

    def tensors(
        self, stored: Mapping[str, Any], device: torch.device | str
    ) -> dict[str, torch.Tensor]:
        """From what `Dataset.read` returns to collated tensors on the device."""

        def converted(values: Any) -> Any:
            if isinstance(values, Ragged):
                return [torch.from_numpy(each) for each in _samples_of(values)]
            return torch.from_numpy(values)

        collated = self({name: converted(each) for name, each in self.check(stored).items()})
        return {name: values.to(device) for name, values in collated.items()}


def _samples_of(batch: Ragged) -> list[NDArray[Any]]:
    return [batch[row] for row in range(len(batch))]


def _beside(tensor: torch.Tensor, values: NDArray[np.int64]) -> torch.Tensor:
    return torch.from_numpy(values).to(tensor.device, non_blocking=True)
