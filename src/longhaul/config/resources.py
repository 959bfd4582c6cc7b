"""The resources that a task's jobs request."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from longhaul.schema import Effect, Settings, text_as_list

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Lines = Annotated[tuple[Text, ...], BeforeValidator(text_as_list)]


class SiteResources(Settings):
    """What any job on a cluster may ask for."""

    runtime: Annotated[PositiveInt, Effect.NONE] = 60  # minutes, for one allocation
    mem_mb: Annotated[NonNegativeInt, Effect.NONE] = 4000  # on each node; 0 leaves it to the site
    threads: Annotated[PositiveInt | None, Effect.ROUNDING] = None  # for each rank
    account: Annotated[Text | None, Effect.NONE] = None
    partition: Annotated[Text | None, Effect.NONE] = None
    qos: Annotated[Text | None, Effect.NONE] = None
    constraint: Annotated[Text | None, Effect.NONE] = None
    sbatch: Annotated[Lines, Effect.NONE] = ()  # extra options, one per item
    setup: Annotated[Lines, Effect.ROUNDING] = ()  # shell lines
    container: Annotated[Lines, Effect.ROUNDING] = ()  # an image, or the words of a command

    @model_validator(mode="after")
    def _options_are_options(self) -> Self:
        for option in self.sbatch:
            if not option.startswith("-") or " " in option.partition("=")[0]:
                raise ValueError(
                    f"has `{option}` in sbatch. List one option to an item, as --name=value"
                )
        return self

    @property
    def given(self) -> dict[str, Any]:
        """Only the values that the config sets. A profile's values take priority over defaults."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


class Resources(SiteResources):
    """Training and shell stages may also have GPUs, and run on several nodes."""

    gpus: Annotated[NonNegativeInt, Effect.ROUNDING] = 0  # on all nodes together
    gpu_model: Annotated[Text | None, Effect.ROUNDING] = None
    nodes: Annotated[PositiveInt, Effect.ROUNDING] = 1
    ranks: Annotated[PositiveInt | None, Effect.ROUNDING] = None

    @model_validator(mode="after")
    def _spread_evenly(self) -> Self:
        for name, count in (("gpus", self.gpus), ("ranks", self.ranks or 0)):
            if count % self.nodes:
                raise ValueError(
                    f"cannot spread {name}: {count} evenly over {self.nodes} nodes. `{name}` "
                    "counts those of all nodes together"
                )
        if self.gpus and self.ranks not in (None, self.gpus):
            raise ValueError("needs one rank for each GPU. Remove `ranks`")
        if self.gpu_model and not self.gpus:
            raise ValueError("has a gpu_model and no gpus. Add `gpus: 1`")
        return self

    def over(self, site: SiteResources) -> "Resources":
        return Resources(**site.given | self.given)

    def for_one_process(self) -> "Resources":
        given = {name: value for name, value in self.given.items() if name != "ranks"}
        return Resources.model_validate(given | {"nodes": 1} | ({"gpus": 1} if self.gpus else {}))
