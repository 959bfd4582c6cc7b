"""A torch module of the user's, which knows nothing of longhaul."""

from longhaul.models.custom.settings import CustomModelSettings
from longhaul.models.spec import ModelSpec

MODEL = ModelSpec(
    name="custom",
    settings=CustomModelSettings,
    build="longhaul.models.custom.network:build",
    infer="longhaul.models.custom.inference:infer",
    export="longhaul.models.custom.export:graph",
)
