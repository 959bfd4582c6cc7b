"""Cuts a batch into micro-batches, and deals them to the ranks.

A loss is computed once for each micro-batch, and batch norm and dropout work on one at a time. So
the cut is part of the result, and must not depend on the number of ranks unless the model says that
it makes no difference.
"""

import logging
import math
from dataclasses import dataclass

import torch

from longhaul.errors import LonghaulError
from longhaul.training.distributed import ProcessGroup
from longhaul.training.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """One forward pass of this rank. Both slices are rows of the batch."""

    number: int  # of its micro-batch
    micro_batch: slice
    rows: slice
    is_shared: bool = False  # The ranks exchange outputs, so that each has whole micro-batches.


class MicroBatches:
    def __init__(self, model: Model, size: int | None, ranks: ProcessGroup) -> None:
        self._model, self._size, self._ranks = model, size, ranks

    def count(self, samples: int) -> int:
        """How many micro-batches a batch of that many samples is cut into."""
        count = math.ceil(samples / (self._size or samples))
        if self._model.separable:
            return min(math.ceil(count / self._ranks.count) * self._ranks.count, samples)
        return count

    def pieces(self, samples: int) -> list[Piece]:
        count, rank, ranks = self.count(samples), self._ranks.rank, self._ranks.count
        batch = slice(0, samples)
        if self._are_shared(samples):
            number = rank * count // ranks
            peers = [other for other in range(ranks) if other * count // ranks == number]
            whole = _part(batch, number, count)
            return [Piece(number, whole, _part(whole, peers.index(rank), len(peers)), True)]
        numbers = range(count * rank // ranks, count * (rank + 1) // ranks)
        return [Piece(n, _part(batch, n, count), _part(batch, n, count)) for n in numbers]

    def share(self, samples: int) -> slice:
        """The rows that this rank loads, of a batch of that many samples."""
        pieces = self.pieces(samples)
        return slice(pieces[0].rows.start, pieces[-1].rows.stop) if pieces else slice(0, 0)

    def all_gather(self, own: torch.Tensor, piece: Piece, samples: int) -> torch.Tensor:
        """The whole micro-batch's rows. The gradient flows through this rank's own rows only."""
        batch = own.new_zeros((samples, *own.shape[1:]))
        batch[piece.rows] = own.detach()
        self._ranks.sum(batch)
        before = batch[piece.micro_batch.start : piece.rows.start]
        return torch.cat([before, own, batch[piece.rows.stop : piece.micro_batch.stop]])

    def check(self, samples: int, label: str) -> None:
        """Raises if a full batch would leave a rank with nothing to do."""
        count, ranks = self.count(samples), self._ranks.count
        if self._are_shared(samples):
            return
        if count < ranks:
            fix = (
                f"Set micro_batch_size to {samples // ranks}" if samples >= ranks else "Enlarge it"
            )
            raise LonghaulError(
                f"{label}: a batch of {samples} makes {count} micro-batch{'es' * (count > 1)}, "
                f"which {ranks} ranks cannot share. {fix}, or ask for fewer ranks."
            )
        if count % ranks and self._ranks.is_main:
            log.warning(
                "%s: %d ranks share %d micro-batches, so some wait for others.", label, ranks, count
            )

    def _are_shared(self, samples: int) -> bool:
        count, ranks = self.count(samples), self._ranks.count
        has_rows_for_all = samples // count >= math.ceil(ranks / count)
        return self._model.samplewise and count < ranks and has_rows_for_all


def _part(rows: slice, number: int, count: int) -> slice:
    size = rows.stop - rows.start
    return slice(rows.start + size * number // count, rows.start + size * (number + 1) // count)
