"""The resumable passes of inference: predict each volume, refine it, and fit a constant baseline.

Each reads and checks a batch on the host, and computes on the job's device.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.centring import VALID
from longhaul.models.autophasenn.network import AutoPhaseNN
from longhaul.models.autophasenn.refinement import batch_size, best_of_starts, random_start, refine
from longhaul.models.autophasenn.scoring import (
    ERRORS,
    SPACE,
    aligned,
    best_gain,
    chi2,
    energy,
    errors,
    misfit,
    overhang,
    peak_offset_px,
)
from longhaul.models.autophasenn.settings import CrystalInference, Refinement
from longhaul.models.request import Request
from longhaul.models.resumable_batches import Arrays, Computed
from longhaul.prepare.samples import MAGNITUDE, OBJECT
from longhaul.shards import Dataset

CRYSTAL = "crystal"
# Strain lowers the peak, which overestimates a crystal's density by up to about these factors.
STRAIN_FACTORS = (1.0, 1.6, 2.5)

Scored = dict[str, Tensor]


@dataclass(frozen=True)
class Solver:
    """Each pass returns a `CRYSTAL`, its χ², and its errors where the truth is known."""

    request: Request[CrystalInference]
    network: AutoPhaseNN
    volumes: Dataset

    @property
    def is_measured(self) -> bool:
        """Whether there is no ground truth, so that crystals can only be checked by their
        misfit."""
        return OBJECT not in self.volumes.fields

    @property
    def has_unknown_units(self) -> bool:
        """Whether the network expects its training data's units, which these volumes may not
        have."""
        is_further = self.request.splits is None
        return self.network.settings.scale == "none" and self.is_measured and is_further

    def predicted(self) -> Computed:
        @torch.inference_mode()
        def make(rows: slice) -> Arrays:
            measured, valid = self._to_device(self.magnitudes(rows)), self._valid_on_device(rows)
            best = self._prediction(measured, measured, valid)
            if self.has_unknown_units:
                unit = measured / _density(measured)
                for factor in STRAIN_FACTORS:
                    tried = self._prediction(unit * factor, measured, valid)
                    better = tried["chi2"] < best["chi2"]
                    best = {n: torch.where(_each(better, v), v, best[n]) for n, v in tried.items()}
            scores = {
                "misfit": misfit(best["chi2"], measured, valid),
                "valid_share": torch.ones_like(best["chi2"])
                if valid is None
                else valid.double().mean(SPACE),
                "peak_offset_px": peak_offset_px(measured),
                "overhang": overhang(measured),
            }
            return _to_host(best | scores | self._errors(rows, best[CRYSTAL]))

        count, size = len(self.volumes), self.request.settings.batch_size
        return self.request.batches.compute("predictions", count, size, make)

    def refined(self, settings: Refinement, predicted: Computed | None) -> Computed:
        """Refines each volume from its prediction, or from a random start if `predicted` is
        None."""
        restarts = predicted is not None and self.is_measured

        @torch.inference_mode()
        def make(rows: slice) -> Arrays:
            magnitudes = self.magnitudes(rows)
            starts = self._to_device(self._starts(rows, magnitudes, predicted))
            measured, valid = self._to_device(magnitudes), self._valid_on_device(rows)
            crystals, history = refine(starts, measured, settings, valid)
            scores = {"chi2": history[:, -1].clone(), "chi2_by_iteration": history}
            if restarts:
                scores["difference"] = torch.empty_like(scores["chi2"])
                for n, first_chi2 in enumerate(history[:, -1].tolist()):
                    one = slice(n, n + 1)
                    mask = None if valid is None else valid[one]
                    best = best_of_starts(crystals[one], first_chi2, measured[one], settings, mask)
                    crystals[one], scores["chi2"][n], scores["difference"][n] = best
            scores["misfit"] = misfit(scores["chi2"], measured, valid)
            return _to_host({CRYSTAL: crystals} | scores | self._errors(rows, crystals))

        count = len(self.volumes)
        if settings.volumes and not restarts:
            count = min(count, settings.volumes)
        name = "refinement" if predicted else "random_start"
        size = batch_size(self.network.settings.size, self.request.device)
        return self.request.batches.compute(name, count, size, make)

    def constant_chi2(self) -> tuple[float, float]:
        """Returns the lowest mean χ² of one magnitude for all volumes, without and with a gain for
        each.

        The first is a weighted mean. The second is the leading singular vector of the normalised
        volumes. Their sum is very close to it, and one step of power iteration refines that.
        """
        count, shape = len(self.volumes), self.volumes.fields[MAGNITUDE].shape
        weighted, units, leading = np.zeros((3, *shape))
        weights = np.zeros(())

        def add(rows: slice) -> None:
            volumes = self._to_device(self.magnitudes(rows)).double()
            inverse = 1 / energy(volumes)
            sums = torch.tensordot(torch.stack([inverse, inverse.sqrt()]), volumes, 1).cpu().numpy()
            weighted[...] += sums[0]
            units[...] += sums[1]
            weights[...] += inverse.sum().item()

        def project(rows: slice) -> None:
            volumes = self._to_device(self.magnitudes(rows)).double()
            shares = torch.tensordot(volumes, self._to_device(units), 3) / energy(volumes)
            leading[...] += torch.tensordot(shares, volumes, 1).cpu().numpy()

        batches, size = self.request.batches, self.request.settings.batch_size
        totals = {"weighted": weighted, "units": units, "weights": weights}
        batches.accumulate("constant", count, size, totals, add)
        batches.accumulate("scaled_constant", count, size, {"leading": leading}, project)
        plain = np.square(weighted).sum() / weights
        scaled = np.square(leading).sum() / (leading * units).sum()
        return float(1 - plain / count), float(1 - scaled / count)

    def magnitudes(self, rows: slice) -> NDArray[np.float32]:
        values, valid = self.volumes.read(rows, [MAGNITUDE])[MAGNITUDE], self.valid(rows)
        for n, (index, volume) in enumerate(zip(self.volumes.indices[rows], values, strict=True)):
            known = volume if valid is None else volume * valid[n]
            if volume.dtype.kind == "c" or volume.min() < 0 or not known.any():
                raise LonghaulError(
                    f"datasets.{self.request.dataset}: the {MAGNITUDE} of sample {index} is "
                    "complex, negative or empty. Check the file, or add a centre step."
                )
        return np.asarray(values, np.float32)

    def valid(self, rows: slice) -> NDArray[np.bool_] | None:
        """Returns which voxels were measured, or None if the dataset does not say."""
        fields = self.volumes.fields
        if VALID not in fields or fields[VALID].shape != fields[MAGNITUDE].shape:
            return None
        return np.asarray(self.volumes.read(rows, [VALID])[VALID], bool)

    def truths(self, rows: slice) -> NDArray[np.complex64]:
        values = self.volumes.read(rows, [OBJECT])[OBJECT]
        for index, truth in zip(self.volumes.indices[rows], values, strict=True):
            if not truth.any():
                raise LonghaulError(
                    f"datasets.{self.request.dataset}: the {OBJECT} of sample {index} is empty. "
                    "Check the file, or remove that field."
                )
        return np.asarray(values, np.complex64)

    def _prediction(self, inputs: Tensor, measured: Tensor, valid: Tensor | None) -> Scored:
        amplitude, phase = self.request.outputs(inputs)
        found = self.network.physics(amplitude, phase)
        if valid is not None:
            found, measured = found * valid, measured * valid
        gain = best_gain(found, measured)
        # A network trained on scaled magnitudes does not predict their absolute size.
        if self.network.settings.scale != "none" or self.has_unknown_units:
            factors = _each(gain.float(), found)
            amplitude, found = amplitude * factors, found * factors
        return {CRYSTAL: torch.polar(amplitude, phase), "chi2": chi2(found, measured), "gain": gain}

    def _starts(
        self, rows: slice, magnitudes: NDArray[np.float32], predicted: Computed | None
    ) -> NDArray[np.complex64]:
        starts = []
        for row, magnitude in enumerate(magnitudes, rows.start):
            start = predicted.read(slice(row, row + 1))[CRYSTAL][0] if predicted else np.zeros(())
            # An all-zero prediction also gets a random start.
            if not start.any():
                start = random_start(magnitude, np.random.default_rng(row))
            amplitude = np.abs(start)
            starts.append(start * (amplitude >= self.network.settings.support * amplitude.max()))
        return np.stack(starts)

    def _errors(self, rows: slice, crystals: Tensor) -> Scored:
        if self.is_measured:
            return {}
        truths = self._to_device(self.truths(rows))
        size = batch_size(truths.shape[-1], truths.device)
        pairs = zip(torch.split(crystals, size), torch.split(truths, size), strict=True)
        found = [errors(aligned(ours, theirs), theirs) for ours, theirs in pairs]
        return {name: torch.cat([each[name] for each in found]) for name in ERRORS}

    def _valid_on_device(self, rows: slice) -> Tensor | None:
        valid = self.valid(rows)
        return None if valid is None else self._to_device(valid)

    def _to_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.request.device)


def _to_host(scored: Scored) -> Arrays:
    return {name: values.contiguous().cpu().numpy() for name, values in scored.items()}


def _each(numbers: Tensor, batch: Tensor) -> Tensor:
    """Shapes one number a volume so that it broadcasts against `batch`."""
    return numbers.view(-1, *[1] * (batch.ndim - 1))


def _density(magnitudes: Tensor) -> Tensor:
    """Returns the amplitude of the unstrained crystal that has each peak and energy."""
    densities = energy(magnitudes) / magnitudes[0].numel() / magnitudes.amax(SPACE)
    return _each(densities.float(), magnitudes)
