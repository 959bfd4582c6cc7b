"""Settings that choose which pretrained weights to load. Planning reads these, so no torch."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StringConstraints, field_validator

from longhaul.schema import Settings, text_as_list


def _canonical(patterns: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Order, repeats and a final dot change nothing, so they stay out of the key."""
    return tuple(sorted({each.removesuffix(".") for each in patterns or ()})) or None


# Names in a state dict. Each covers that name and all below it, and may hold `*`.
Patterns = Annotated[
    tuple[Annotated[str, StringConstraints(min_length=1)], ...] | None,
    BeforeValidator(text_as_list),
    AfterValidator(_canonical),
]


class InitWeights(Settings):
    """How the file that `train.init_from` names maps onto the model."""

    key: str | None = None
    rename: dict[str, str] | None = None
    include: Patterns = None
    exclude: Patterns = None

    @field_validator("rename")
    @classmethod
    def _without_final_dots(cls, given: dict[str, str] | None) -> dict[str, str] | None:
        pairs = (given or {}).items()
        return {old.removesuffix("."): new.removesuffix(".") for old, new in pairs} or None
