"""An experiment's model, and the inference settings that go with it."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from longhaul import registry
from longhaul.config.choices import AnyInference, AnyModel
from longhaul.schema import Settings


class ModelChoice(Settings):
    model: AnyModel
    infer: Annotated[AnyInference, Field(default_factory=dict, validate_default=True)]

    @field_validator("infer", mode="before")
    @classmethod
    def _validate_for_the_model(cls, given: Any, info: ValidationInfo) -> Any:
        if (model := info.data.get("model")) is None:
            raise ValueError("depends on the model, which has a fault")
        kinds = [spec.settings.INFER for spec in registry.built_in_models().values()]
        for key in given if isinstance(given, dict) else ():
            is_known = any(key in kind.model_fields for kind in kinds)
            if is_known and key not in model.INFER.model_fields:
                raise ValueError(f"has {key}, which {model.name} does not take. Remove it")
        return model.INFER.model_validate(given)
