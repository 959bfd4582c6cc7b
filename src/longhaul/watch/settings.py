"""What `longhaul watch` is told about a scan: a dataset's settings, for files given by path."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from longhaul.config.fields import with_scale
from longhaul.config.messages import dotted, explain, suggestion
from longhaul.errors import LonghaulError
from longhaul.models.settings import InferSettings
from longhaul.prepare.fields import ArrayField, MaskRef, MembersField
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.samples import FRAMES, POSITIONS
from longhaul.schema import Settings, checksum, key_settings
from longhaul.trained import TrainedModel
from longhaul.watch.folder_frames import NUMBERED

MASK = "mask"
# The keys of --config, with the settings that apply to a growing scan if not all do.
GROUPS = {
    FRAMES: {"array", "members", MASK},
    POSITIONS: {"array", "axes", "unit"},
    MASK: {"array", "marks"},
    "geometry": set(),
    "infer": set(),
}

Kind = TypeVar("Kind", bound=Settings)


@dataclass(frozen=True)
class ScanSettings:
    paths: dict[str, Path]  # of the frames, the positions and any mask
    frames: MembersField  # Its `members` apply if the scan turns out to be a folder.
    positions: ArrayField
    geometry: Geometry
    infer: InferSettings
    were_lengths: bool  # whether the training's positions were

    @property
    def key(self) -> str:
        """A checksum of all that decides the image, besides the model and the scan's files."""
        paths = {name: os.path.abspath(path) for name, path in self.paths.items()}
        settings = key_settings([self.frames, self.positions, self.geometry, self.infer])
        # A model may treat a setting that is left out otherwise than its default, as with `refine`.
        stated = sorted(self.infer.model_fields_set)
        return checksum([paths, settings, self.infer.batch_size, stated])

    @classmethod
    def of(cls, model: TrainedModel, paths: dict[str, Path], config: dict[str, Any]) -> Self:
        """Whatever `config` does not set is as it was in training, as for an inference dataset."""
        for name, group in config.items():
            if name not in GROUPS:
                raise LonghaulError(f"--config {name} is not a setting. {suggestion(name, GROUPS)}")
            if not isinstance(group, dict):
                raise LonghaulError(f"--config {name} takes settings in braces: '{{KEY: VALUE}}'.")
            if unknown := sorted(group.keys() - GROUPS[name] if GROUPS[name] else ()):
                hint = suggestion(unknown[0], GROUPS[name])
                raise LonghaulError(f"--config {name}.{unknown[0]} is not a setting. {hint}")

        def validated(kind: type[Kind], name: str, **defaults: Any) -> Kind:
            try:
                return kind.model_validate(defaults | config.get(name, {}))
            except ValidationError as error:
                place, problem = explain(error, kind)
                raise LonghaulError(f"--config {dotted((name, *place))} {problem}") from None

        mask = None
        if MASK in paths or MASK in config:
            paths = {MASK: paths[FRAMES]} | paths
            mask = validated(MaskRef, MASK, file=MASK)
        frames = validated(MembersField, FRAMES, file=FRAMES, members=NUMBERED, mask=mask)
        geometry = validated(Geometry, "geometry")
        positions = validated(ArrayField, POSITIONS, file=POSITIONS, axes=model.origin.axes)
        scale = geometry.over(model.origin.geometry)
        sizing = model.measured_steps if model.origin.probes else None
        scaled = with_scale({POSITIONS: positions}, scale, sizing)[POSITIONS]
        assert isinstance(scaled, ArrayField)
        infer = validated(model.settings.INFER, "infer")
        return cls(paths, frames, scaled, geometry, infer, bool(model.origin.measured_geometry))
