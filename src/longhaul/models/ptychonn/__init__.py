"""PtychoNN (Cherukara et al., 2020): a diffraction frame in, amplitude and phase out."""

from longhaul.models.ptychonn.hooks import ScanHooks
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.ptychonn.steps import Patches, Reconstruct, Synthesise
from longhaul.models.spec import ModelSpec

MODEL = ModelSpec(
    name="ptychonn",
    settings=PtychoNNSettings,
    build="longhaul.models.ptychonn.network:build",
    infer="longhaul.models.ptychonn.inference:infer",
    live="longhaul.models.ptychonn.live:LiveScan",
    outputs=("amplitude", "phase"),
    steps=(Patches, Reconstruct, Synthesise),
    simulations=(SimulatedScan,),
    hooks=ScanHooks(),
    stage_versions={"train": 3, "infer": 2},
    migrations={1: "longhaul.models.ptychonn.network:from_version_1"},
    masks_missing_pixels=True,
)
