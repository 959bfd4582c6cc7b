"""The models that a config may name."""

from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from longhaul.models.autophasenn.settings import AutoPhaseNNSettings, CrystalInference
from longhaul.models.own.settings import OwnModel
from longhaul.models.ptychonn.settings import PtychoNNSettings, ScanInference
from longhaul.models.settings import InferSettings
from longhaul.models.unet.settings import TiledInference, UNetSettings
from longhaul.own.settings import ByName
from longhaul.schema import Settings


def _with_a_name(given: Any) -> Any:
    if isinstance(given, dict) and "name" not in given:
        raise ValueError("does not say which kind it is. Add 'name'")
    if not isinstance(given, str | dict | Settings):
        raise ValueError(f"must be a name, or a group of keys and values, not {given!r}")
    return {"name": given} if isinstance(given, str) else given


AnyModel = Annotated[
    PtychoNNSettings | AutoPhaseNNSettings | UNetSettings | OwnModel,
    ByName("name"),
    BeforeValidator(_with_a_name),
]
AnyInference = ScanInference | CrystalInference | TiledInference | InferSettings


class ModelChoice(Settings):
    """A model, and the settings of inference that this model takes."""

    model: AnyModel
    infer: Annotated[AnyInference, Field(default_factory=dict, validate_default=True)]

    @field_validator("infer", mode="before")
    @classmethod
    def _as_the_model_takes_it(cls, given: Any, info: ValidationInfo) -> Any:
        if (model := info.data.get("model")) is None:
            raise ValueError("depends on the model, which has a fault")
        for key in given if isinstance(given, dict) else ():
            is_known = any(key in kind.model_fields for kind in get_args(AnyInference))
            if is_known and key not in model.INFER.model_fields:
                raise ValueError(f"has {key}, which {model.name} does not take. Remove it")
        return model.INFER.model_validate(given)
