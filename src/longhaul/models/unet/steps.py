"""The step that maps a mask's values to class indices."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from longhaul.prepare.samples import LABEL
from longhaul.prepare.step import FieldStep, UnfitError
from longhaul.schema import Name


class Classes(FieldStep):
    """`values` holds the mask's value for each class, background first.

    Those in `ignore` become -1. As 255, a model with no `ignore_label` could take them for white.
    """

    step: Literal["classes"] = "classes"
    field: Name = LABEL
    values: Annotated[tuple[int, ...], Field(min_length=1, max_length=255)]
    ignore: Annotated[tuple[int, ...], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _values_differ(self) -> Self:
        if len(set(self.values)) < max(len(self.values), 2):
            raise ValueError("needs another value for each class, the background's first")
        if both := set(self.values).intersection(self.ignore or ()):
            raise ValueError(f"has {min(both)} in both values and ignore. Remove one")
        return self

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        classes = np.full(values.shape, len(self.values), np.int16 if self.ignore else np.uint8)
        for number, value in enumerate(self.values):
            classes[values == value] = number
        for value in self.ignore or ():
            classes[values == value] = -1
        if (unknown := values[classes == len(self.values)]).size:
            raise UnfitError(
                f"{self.field} holds {unknown[0]}, which is not among its values "
                f"{list(self.values)}. Add it there, or correct the mask"
            )
        return classes
