"""UNet's settings, and the samples that it can take."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from longhaul.formats.arrays import MAX_CHANNELS_LAST
from longhaul.models.settings import InferSettings, ModelSettings
from longhaul.prepare.samples import IMAGE, LABEL, Shapes
from longhaul.prepare.step import UnfitError, describe
from longhaul.schema import Effect, Pair
from longhaul.usercode.settings import BuiltIn, EitherLoss, UserLoss

# Marks the pixels without a label. No class has this index.
IGNORED = 255

LossName = Literal["bce", "multilabel_bce", "ssce", "ssce_dice"]


class TiledInference(InferSettings):
    batch_size: Annotated[PositiveInt, Effect.ROUNDING] = 8
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.25  # of a tile's side


class UNetSettings(ModelSettings):
    INFER: ClassVar[type[InferSettings]] = TiledInference
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ((IMAGE,),)
    truths: ClassVar[tuple[str, ...]] = (LABEL,)

    name: Literal["unet"]
    width: PositiveInt = 32
    depth: Annotated[int, Field(ge=1, le=8)] = 4
    image_shape: Pair = (256, 256)
    num_classes: Annotated[int, Field(ge=2, le=255)] = 2
    ignore_label: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    loss: Annotated[Annotated[LossName, BuiltIn] | UserLoss, EitherLoss] = "ssce_dice"
    normalise: Literal["zero_centered", "zero_one", "standard_score"] = "standard_score"
    augment: bool = True
    brightness: float = 0.0

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.loss == "bce" and self.num_classes > 2:
            raise ValueError(
                f"has {self.num_classes} classes, and bce tells only two apart. Set loss to "
                "multilabel_bce, ssce or ssce_dice"
            )
        if self.ignore_label is not None and 0 <= self.ignore_label < self.num_classes:
            raise ValueError(
                f"has {self.ignore_label} as its ignore_label, which is also a class. List it "
                "under `ignore` in a classes step, and set ignore_label to -1"
            )
        # Batch norm needs more than one pixel at the bottom, even in a batch of one.
        multiple = 2**self.depth
        if any(side % multiple or side == multiple for side in self.image_shape):
            raise ValueError(
                f"has an image_shape of {describe(self.image_shape)}, which cannot be halved "
                f"{self.depth} times. Use multiples of {multiple} from {2 * multiple}, or a lower "
                "depth"
            )
        return self

    def join_settings(self) -> dict[str, Any]:
        return {} if self.normalise == "standard_score" else {"scaled_by_type": [IMAGE]}

    def check(self, shapes: Shapes, *, training: bool) -> None:
        for field in (IMAGE, LABEL) if training else (IMAGE,):
            if field not in shapes:
                raise UnfitError(
                    f"unet needs the field {field}, and there are {', '.join(shapes)}. Add it "
                    "under fields"
                )
        image, label = shapes[IMAGE], shapes.get(LABEL)
        if image is None:
            return
        if len(image) not in (2, 3) or image[-1] in range(MAX_CHANNELS_LAST + 1):
            raise UnfitError(
                f"unet takes images of rows×columns, or channels×rows×columns, not "
                f"{describe(image)}. Save the channels first, and check sample_axes"
            )
        if label is not None and label not in (image[-2:], (1, *image[-2:])):
            raise UnfitError(
                f"{LABEL} is {describe(label)}, and {IMAGE} has {describe(image[-2:])} pixels. "
                "Give one class for each pixel, and run a step that changes the size on both fields"
            )
