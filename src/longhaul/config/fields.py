"""How a dataset's fields fit together, and what its other settings mean for them."""

from collections.abc import Mapping, Sequence

from longhaul.formats.units import METRES, PIXELS
from longhaul.prepare.fields import ArrayField, FieldSource, MembersField, is_stacked, mask_of
from longhaul.prepare.geometry import Geometry, Scale
from longhaul.prepare.images import Bin, Crop, Resize
from longhaul.prepare.samples import FRAMES, IMAGE, LABEL, POSITIONS, VOLUMES
from longhaul.prepare.step import Step, steps_on
from longhaul.schema import decisive


def fields_fault(fields: Mapping[str, FieldSource]) -> str | None:
    has_stacks = is_stacked(fields)
    for name, field in fields.items():
        for key in ("axes", "unit") if name != POSITIONS else ():
            if getattr(field, key, None):
                return f"has {key} in {name}, and only {POSITIONS} takes it. Remove it"
        if getattr(field, "scale", None):
            return f"has scale in {name}, which is not a setting. Use unit and geometry"
        if mask_of(field) and (name == POSITIONS or not has_stacks):
            return f"has a mask in {name}, and only a stack of frames takes one. Remove it"
        is_joinable = isinstance(field, MembersField) and not field.crops
        can_stack = is_joinable and name not in (IMAGE, LABEL, POSITIONS)
        if has_stacks and not (can_stack or is_stacked({name: field})):
            return "has fields with members, and fields without. Give members to all"
    return None


def grid_fault(geometry: Geometry, steps: Sequence[Step]) -> str | None:
    """A crystal's voxel follows from the detector's pixel, and from the bins of `centre` alone."""
    for step in steps if geometry.rocking_step_deg else ():
        if step.step in ("bin", "resize", "upsample", "oversample") and VOLUMES & {*step.writes}:
            return (
                f"has the geometry of a rocking curve, and its {step.step} step would make its "
                "voxel sizes wrong. Remove the step: centre bins a volume"
            )
    return None


def has_lengths(fields: Mapping[str, FieldSource]) -> bool:
    """Whether the config says that the positions are lengths."""
    return getattr(fields.get(POSITIONS), "unit", None) in METRES


def with_scale(
    fields: Mapping[str, FieldSource], geometry: Geometry, before_reconstruct: Sequence[Step] | None
) -> dict[str, FieldSource]:
    """The positions are given all that decides their pixels, so that it is in their key.

    What they have already is from a model's training set, and stays where nothing else is said.
    """
    field = fields.get(POSITIONS)
    if not isinstance(field, ArrayField):
        return dict(fields)
    old = field.scale or Scale()
    geometry = geometry.over(old.geometry or Geometry())
    steps = old.steps
    if before_reconstruct is not None:
        sizing = [
            s for s in steps_on(FRAMES, before_reconstruct) if isinstance(s, Crop | Bin | Resize)
        ]
        steps = decisive(sizing) if any(isinstance(step, Crop) for step in sizing) else None
    # With no `unit`, the file may state one. The plan leaves the geometry out where it does not.
    counts = field.unit != PIXELS and geometry.stated
    scale = Scale(geometry=geometry if counts else None, steps=steps)
    return {
        **fields,
        POSITIONS: field.model_copy(update={"scale": scale if decisive(scale) else None}),
    }
