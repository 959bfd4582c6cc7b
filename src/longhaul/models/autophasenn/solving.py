"""The resumable passes of inference: predict each volume, refine it, and fit a constant
baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.network import AutoPhaseNN
from longhaul.models.autophasenn.refinement import Crystal, best_of_starts, random_start, refine
from longhaul.models.autophasenn.scoring import (
    aligned,
    best_gain,
    chi2,
    errors,
    misfit,
    overhang,
    peak_offset_px,
)
from longhaul.models.autophasenn.settings import CrystalInference, Refinement
from longhaul.models.autophasenn.steps import VALID
from longhaul.models.request import Request
from longhaul.models.resumable_batches import Arrays, Computed
from longhaul.prepare.samples import MAGNITUDE, OBJECT
from longhaul.shards import Dataset

CRYSTAL = "crystal"
# Strain lowers the peak, which overestimates a crystal's density by up to about these factors.
STRAIN_FACTORS = (1.0, 1.6, 2.5)

Scored = dict[str, Any]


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
        def scored(rows: slice, inputs: NDArray[Any], measured: NDArray[Any]) -> list[Scored]:
            amplitude, phase = self.request.outputs(torch.from_numpy(inputs))
            found = self.network.physics(amplitude, phase).cpu().numpy()
            crystals = torch.polar(amplitude, phase).cpu().numpy()
            return [*map(self._scored, range(rows.start, rows.stop), crystals, found, measured)]

        @torch.inference_mode()
        def make(rows: slice) -> Arrays:
            magnitudes = self.magnitudes(rows)
            tried = [scored(rows, magnitudes, magnitudes)]
            if self.has_unknown_units:
                unit = np.stack([volume / np.float32(_density(volume)) for volume in magnitudes])
                tried += [scored(rows, unit * factor, magnitudes) for factor in STRAIN_FACTORS]
            each = zip(*tried, strict=True)
            return _stacked([min(found, key=lambda scores: scores["chi2"]) for found in each])

        count, size = len(self.volumes), self.request.settings.batch_size
        return self.request.batches.compute("predictions", count, size, make)

    def refined(self, settings: Refinement, predicted: Computed | None) -> Computed:
        """Refines each volume from its prediction, or from a random start if `predicted` is
        None."""

        def make(rows: slice) -> Arrays:
            (magnitude,) = self.magnitudes(rows)
            start = predicted.read(rows)[CRYSTAL][0] if predicted else np.zeros(())
            # An all-zero prediction also gets a random start.
            if not start.any():
                start = random_start(magnitude, np.random.default_rng(rows.start))
            start = start * (np.abs(start) >= self.network.settings.support * np.abs(start).max())
            valid = self.valid(rows.start)
            crystal, history = refine(start, magnitude, settings, valid)
            scores = {"chi2": history[-1], "chi2_by_iteration": history}
            if predicted and self.is_measured:
                best = best_of_starts(crystal, history[-1], magnitude, settings, valid)
                crystal, scores["chi2"], scores["difference"] = best
            scores["misfit"] = misfit(scores["chi2"], magnitude[valid])
            return _stacked([{CRYSTAL: crystal} | scores | self._errors(rows.start, crystal)])

        count = len(self.volumes)
        if settings.volumes and not (predicted and self.is_measured):
            count = min(count, settings.volumes)
        name = "refinement" if predicted else "random_start"
        return self.request.batches.compute(name, count, 1, make)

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
            for volume in self.magnitudes(rows).astype(np.float64):
                energy = np.square(volume).sum()
                weighted[...] += volume / energy
                units[...] += volume / np.sqrt(energy)
                weights[...] += 1 / energy

        def project(rows: slice) -> None:
            for volume in self.magnitudes(rows).astype(np.float64):
                leading[...] += volume * ((volume * units).sum() / np.square(volume).sum())

        batches, size = self.request.batches, self.request.settings.batch_size
        totals = {"weighted": weighted, "units": units, "weights": weights}
        batches.accumulate("constant", count, size, totals, add)
        batches.accumulate("scaled_constant", count, size, {"leading": leading}, project)
        plain = np.square(weighted).sum() / weights
        scaled = np.square(leading).sum() / (leading * units).sum()
        return float(1 - plain / count), float(1 - scaled / count)

    def magnitudes(self, rows: slice) -> NDArray[np.float32]:
        values = self.volumes.read(rows, [MAGNITUDE])[MAGNITUDE]
        for index, volume in zip(self.volumes.indices[rows], values, strict=True):
            if volume.dtype.kind == "c" or volume.min() < 0 or not volume.any():
                raise LonghaulError(
                    f"datasets.{self.request.dataset}: the {MAGNITUDE} of sample {index} is "
                    "complex, negative or empty. Check the file, or add a centre step."
                )
        return np.asarray(values, np.float32)

    def valid(self, row: int) -> NDArray[np.bool_]:
        shape = self.volumes.fields[MAGNITUDE].shape
        if VALID not in self.volumes.fields or self.volumes.fields[VALID].shape != shape:
            return np.ones(shape, bool)
        return np.asarray(self.volumes.read([row], [VALID])[VALID][0], bool)

    def truth(self, row: int) -> NDArray[Any] | None:
        if OBJECT not in self.volumes.fields:
            return None
        truth: NDArray[Any] = self.volumes.read([row], [OBJECT])[OBJECT][0]
        return truth

    def _scored(
        self, row: int, crystal: Crystal, found: NDArray[Any], measured: NDArray[Any]
    ) -> Scored:
        valid = self.valid(row)
        gain = best_gain(found[valid], measured[valid])
        # A network trained on scaled magnitudes does not predict their absolute size.
        knows_size = self.network.settings.scale == "none" and not self.has_unknown_units
        used = np.float32(1 if knows_size else gain)
        error = chi2(found[valid] * used, measured[valid])
        return {
            CRYSTAL: crystal * used,
            "chi2": error,
            "misfit": misfit(error, measured[valid]),
            "valid_share": valid.mean(),
            "gain": gain,
            "peak_offset_px": peak_offset_px(measured),
            "overhang": overhang(measured),
        } | self._errors(row, crystal * used)

    def _errors(self, row: int, crystal: Crystal) -> dict[str, float]:
        if (truth := self.truth(row)) is None:
            return {}
        if not truth.any():
            raise LonghaulError(
                f"datasets.{self.request.dataset}: the {OBJECT} of sample "
                f"{self.volumes.indices[row]} is empty. Check the file, or remove that field."
            )
        return errors(aligned(crystal, truth), truth)


def _density(magnitude: NDArray[Any]) -> float:
    """Returns the amplitude of the unstrained crystal that has this peak and this energy."""
    return float(np.square(magnitude, dtype=np.float64).mean() / magnitude.max())


def _stacked(volumes: list[Scored]) -> Arrays:
    return {name: np.stack([each[name] for each in volumes]) for name in volumes[0]}
