"""UNet: from an image to the class of each pixel."""

from longhaul.models.spec import ModelSpec
from longhaul.models.unet.settings import UNetSettings
from longhaul.models.unet.simulation import SimulatedCells
from longhaul.models.unet.steps import Classes

MODEL = ModelSpec(
    name="unet",
    settings=UNetSettings,
    build="longhaul.models.unet.network:build",
    infer="longhaul.models.unet.inference:infer",
    export="longhaul.models.unet.export:graph",
    steps=(Classes,),
    simulations=(SimulatedCells,),
)
