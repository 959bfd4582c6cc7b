"""What a task's jobs ask for."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from longhaul.schema import Effect, Settings

# The stages that may have several ranks and nodes.
SPREAD = ("train", "run")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Lines = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]


class SiteResources(Settings):
    """What any job on a cluster may ask for."""

    runtime: Annotated[PositiveInt, Effect.NONE] = 60  # minutes, for one allocation
    mem_mb: Annotated[NonNegativeInt, Effect.NONE] = 4000  # on each node; 0 leaves it to the site
    threads: Annotated[PositiveInt | None, Effect.ROUNDING] = None  # for each rank
    account: Annotated[Text | None, Effect.NONE] = None
    partition: Annotated[Text | None, Effect.NONE] = None
    qos: Annotated[Text | None, Effect.NONE] = None
    constraint: Annotated[Text | None, Effect.NONE] = None
    sbatch: Annotated[Lines, Effect.NONE] = ()  # further options, a word each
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
        """What the config states, as against defaults, which yield to a profile's."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


class Resources(SiteResources):
    """A training, or a user's own stage, may also have GPUs, and spread over nodes."""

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
