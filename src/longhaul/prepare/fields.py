"""The `fields` settings, which say where each field is stored in a dataset's files."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, PositiveFloat, Tag

from longhaul.formats.members import ArrayRef
from longhaul.formats.units import METRES, PIXELS, parse_unit
from longhaul.prepare.geometry import Scale
from longhaul.schema import Name, Settings


class MaskRef(ArrayRef):
    """A detector mask. `marks` says whether its nonzero pixels are the bad or the good ones."""

    marks: Literal["bad", "good"] | None = None


Mask = Annotated[
    Annotated[MaskRef, Tag("<mask>")] | Annotated[Literal["none"], Tag("<none>")],
    Discriminator(lambda value: "<none>" if isinstance(value, str) else "<mask>"),
]


def _two_axes(value: Any) -> Any:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    names = [str(each).strip() for each in value] if is_pair else []
    if value is not None and len({name.removeprefix("-") for name in names} - {""}) != 2:
        raise ValueError(
            f"must name what gives a position's row and its column, as in [y, -x], not {value!r}"
        )
    return value and tuple(names)


def _length_unit(text: str | None) -> str | None:
    if text is not None and parse_unit(text) not in (PIXELS, *METRES):
        raise ValueError(f"must be one of {', '.join((PIXELS, *METRES))}, not {text!r}")
    return text and parse_unit(text)


class ArrayField(ArrayRef):
    # The number of leading axes that index samples, or of trailing axes if negative. By default,
    # all axes except those of one image, volume or position.
    sample_axes: int | None = None
    mask: Mask | None = None
    # For positions.
    axes: Annotated[tuple[str, str] | None, BeforeValidator(_two_axes)] = None
    unit: Annotated[str | None, AfterValidator(_length_unit)] = None
    scale: Scale | None = None  # filled in by the plan


class MembersField(Settings):
    """Each member of a file that matches the pattern `members` is one sample.

    With `crops`, the id of a CSV index, each row of the index is a sample, cropped from the member
    that it names. If another field has no `members`, the members are joined into one stack.
    """

    file: Name
    members: str
    array: str | None = None
    crops: Name | None = None
    channels: Literal[1, 3] | None = None  # convert images to this many channels
    ragged: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None
    mask: Mask | None = None


def _class_ids(value: Any) -> Any:
    ids = list(value) if isinstance(value, list | tuple) else [value]
    are_numbers = all(type(each) is int and each > 0 for each in ids)
    if value != "all" and not (ids and are_numbers and len(set(ids)) == len(ids)):
        raise ValueError(f"must be all, or different ClassIds such as [3, 4], not {value!r}")
    return value if value == "all" else tuple(ids)


class RunLengthField(Settings):
    """Run-length encoded masks for the field `image`, in a CSV. `run_lengths` selects classes."""

    file: Name
    member: str | None = None
    run_lengths: Annotated[Literal["all"] | tuple[int, ...], BeforeValidator(_class_ids)]


class RasterField(Settings):
    """Positions on a grid, for frames that are saved as (scan row, scan column, …)."""

    raster_step_px: PositiveFloat


def _field_kind(value: Any) -> str:
    keys = value if isinstance(value, dict) else getattr(value, "__dict__", ())
    kinds = {"raster_step_px": "<raster>", "run_lengths": "<runs>", "members": "<members>"}
    return next((kind for key, kind in kinds.items() if key in keys), "<array>")


FieldSource = Annotated[
    Annotated[ArrayField, Tag("<array>")]
    | Annotated[MembersField, Tag("<members>")]
    | Annotated[RunLengthField, Tag("<runs>")]
    | Annotated[RasterField, Tag("<raster>")],
    Discriminator(_field_kind),
]


def is_stacked(fields: Mapping[str, FieldSource]) -> bool:
    """Returns whether fields are arrays of all the samples, and not one file per sample."""
    return any(isinstance(field, ArrayField | RasterField) for field in fields.values())


def mask_of(field: FieldSource) -> MaskRef | None:
    mask = getattr(field, "mask", None)
    return mask if isinstance(mask, MaskRef) else None
