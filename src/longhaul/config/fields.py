"""Checking a dataset's fields against each other, and deriving the scale of its positions."""

from collections.abc import Mapping, Sequence

from longhaul.formats.units import PIXELS
from longhaul.prepare.fields import ArrayField, FieldSource, MembersField, is_stacked, mask_of
from longhaul.prepare.geometry import Geometry, Scale
from longhaul.prepare.images import Bin, Crop, Resize
from longhaul.prepare.samples import FRAMES, IMAGE, LABEL, POSITIONS
from longhaul.prepare.step import Step, steps_on
from longhaul.schema import key_settings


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


def with_scale(
    fields: Mapping[str, FieldSource], geometry: Geometry, sizing_steps: Sequence[Step] | None
) -> dict[str, FieldSource]:
    """Attach to the positions all that converts them to pixels, so that it enters their key.

    An existing scale is inherited from the training set, and is kept unless it is overridden.
    `sizing_steps` are those before the step that defines the pixel size, if there is one.
    """
    field = fields.get(POSITIONS)
    if not isinstance(field, ArrayField):
        return dict(fields)
    old = field.scale or Scale()
    geometry = geometry.over(old.geometry or Geometry())
    steps = old.steps
    if sizing_steps is not None:
        sizing = [s for s in steps_on(FRAMES, sizing_steps) if isinstance(s, Crop | Bin | Resize)]
        steps = key_settings(sizing) if any(isinstance(step, Crop) for step in sizing) else None
    # With no `unit`, the file may state one. The plan leaves the geometry out where it does not.
    counts = field.unit != PIXELS and geometry.stated
    scale = Scale(geometry=geometry if counts else None, steps=steps)
    return {
        **fields,
        POSITIONS: field.model_copy(update={"scale": scale if key_settings(scale) else None}),
    }
