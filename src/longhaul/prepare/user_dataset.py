"""Samples from a user's map-style dataset, for a dataset's `python`."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.prepare.ragged import RaggedAxes, batched, declared_shape, require_same_form
from longhaul.prepare.samples import ADDED, IDENTITY, POSITIONS, SYNTHETIC, Batch, Shapes
from longhaul.schema import NAME_PATTERN
from longhaul.usercode import running
from longhaul.usercode.seeding import seed_of, seeded
from longhaul.usercode.settings import Named
from longhaul.usercode.values import as_numbers

# The fields of a sample that is a pair, as torch's datasets give them.
INPUT, TARGET = "input", "target"


class PythonDataset(Named):
    ragged: RaggedAxes = None


class UserSamples:
    """Each process builds the user's dataset for itself, and one thread at a time reads it."""

    def __init__(self, spec: PythonDataset, files: Mapping[str, Path]) -> None:
        self._spec, self._files = spec, files
        self._name = name = spec.reference
        self._axes = defaultdict(tuple, spec.ragged or {})
        if isinstance(self._source, Mapping) or not all(
            hasattr(self._source, method) for method in ("__len__", "__getitem__")
        ):
            raise LonghaulError(
                f"{name} gave something {running.kind_of(self._source)}. Return a list of samples, "
                "or an object with __len__ and __getitem__."
            )
        with running.user_errors(name):
            self.count = len(self._source)
        if not self.count:
            raise LonghaulError(f"{name} has no samples. Check its params and files.")
        self.first, self._checked_in = self._sample(0), 0
        if unknown := (spec.ragged or {}).keys() - self.first:
            raise LonghaulError(
                f"{name} has no field {min(unknown)}, which `ragged` names. Its fields are "
                f"{', '.join(self.first)}."
            )
        self.shapes: Shapes = {
            field: declared_shape(values, self._axes[field], self._where(field, 0))
            for field, values in self.first.items()
        }

    def read(self, start: int, stop: int) -> Batch:
        if self._checked_in != os.getpid():
            self._check_repeats()
        samples = [self._sample(index) for index in range(start, stop)]
        for index, sample in enumerate(samples, start):
            if sample.keys() != self.first.keys():
                raise LonghaulError(
                    f"{self._name}: sample {index} has {', '.join(sample)}, and sample 0 has "
                    f"{', '.join(self.first)}. Give all samples the same fields."
                )
            for field, values in sample.items():
                where = self._where(field, index)
                require_same_form(field, values, self.first[field], self._axes[field], where)
        batch = {f: batched([each[f] for each in samples], self._axes[f]) for f in self.first}
        return batch | {
            IDENTITY: np.arange(start, stop, dtype=np.uint64),
            SYNTHETIC: np.zeros(stop - start, bool),
        }

    def _check_repeats(self) -> None:
        """Parts from different workers and attempts fit together only if it is deterministic."""
        again = self._sample(0)
        if not all(np.array_equal(self.first[field], again.get(field, [])) for field in self.first):
            raise LonghaulError(
                f"{self._name} gave two different results for sample 0. Seed its generator, as in "
                "np.random.default_rng(index)."
            )
        self._checked_in = os.getpid()

    @property
    def _source(self) -> Any:
        return running.once(self._spec, partial(seeded, self._build, seed_of("start")))

    def _build(self) -> Any:
        if self._files and not running.takes(running.load(self._spec), "files"):
            raise LonghaulError(
                f"{self._name} has no parameter `files`, which is given the paths of the "
                "dataset's files. Add it."
            )
        return running.build(self._spec, files=dict(self._files))

    def _sample(self, index: int) -> Batch:
        source = self._source

        def get() -> Batch:
            with running.user_errors(self._name, lambda: f"It was asked for sample {index}."):
                given = source[index]
            fields = sorted(self._by_field(given, index).items())
            return {
                name: as_numbers(
                    value, self._where(name, index), may_be_empty=bool(self._axes[name])
                )
                for name, value in fields
            }

        sample = seeded(get, seed_of(index))
        if POSITIONS in sample and not self._axes[POSITIONS]:
            if sample[POSITIONS].shape != (2,):
                raise LonghaulError(f"{self._where(POSITIONS, index)} must be one (row, column).")
            sample[POSITIONS] = sample[POSITIONS].astype(np.float64)
        return sample

    def _by_field(self, given: Any, index: int) -> Mapping[str, Any]:
        if hasattr(given, "_asdict"):
            given = given._asdict()
        if isinstance(given, tuple) and len(given) in (1, 2):
            return dict(zip((INPUT, TARGET), given, strict=False))
        if isinstance(given, tuple | Mapping) and (isinstance(given, tuple) or not given):
            raise LonghaulError(
                f"{self._name}: sample {index} has {len(given)} values. Return a pair, or a dict "
                "of fields."
            )
        fields = given if isinstance(given, Mapping) else {INPUT: given}
        for name in fields:
            if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or name in ADDED:
                raise LonghaulError(
                    f"{self._name}: a field cannot be named {name!r}. Use letters, digits, _ and "
                    f"-, and none of {', '.join(ADDED)}."
                )
        return fields

    def _where(self, field: str, index: int) -> str:
        return f"{self._name}: {field} of sample {index}"
