"""What a dataset of rocking curves must not do."""

from longhaul.models.hooks import DatasetHooks
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.samples import VOLUMES
from longhaul.prepare.step import Step

RESAMPLING_STEPS = ("bin", "resize", "upsample", "oversample")


class CrystalHooks(DatasetHooks):
    def geometry_fault(self, steps: tuple[Step, ...], geometry: Geometry) -> str | None:
        """Voxel sizes are computed from the detector's pixel and the binning of `centre` only."""
        for step in steps if geometry.rocking_step_deg else ():
            if step.step in RESAMPLING_STEPS and VOLUMES & {*step.writes}:
                return (
                    f"has the geometry of a rocking curve, and its {step.step} step would make its "
                    "voxel sizes wrong. Remove the step: centre bins a volume"
                )
        return None
