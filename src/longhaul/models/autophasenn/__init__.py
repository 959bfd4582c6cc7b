"""AutoPhaseNN: from a 3D Bragg diffraction magnitude to the crystal."""

from longhaul.models.autophasenn.centring import Centre
from longhaul.models.autophasenn.flat_field import FlatField
from longhaul.models.autophasenn.hooks import CrystalHooks
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from longhaul.models.autophasenn.upsampling import Oversample, Upsample
from longhaul.models.spec import ModelSpec

MODEL = ModelSpec(
    name="autophasenn",
    settings=AutoPhaseNNSettings,
    build="longhaul.models.autophasenn.network:build",
    infer="longhaul.models.autophasenn.inference:infer",
    outputs=("amplitude", "phase"),
    steps=(Upsample, Oversample, Centre, FlatField),
    simulations=(SimulatedCrystals,),
    hooks=CrystalHooks(),
    stage_versions={"infer": 2},
)
