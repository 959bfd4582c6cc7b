"""Every key that a config may hold, with its type and default.

In a key, `*` is a name of the user's, `[]` an item of a list, and `(kind)` says which kind of
group it belongs to, as in `datasets.*.prepare[](crop).size` or `experiments.*.model(unet).depth`.
"""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic_core import to_jsonable_python

from longhaul.config.sabath.translation import DatasetChoice, ModelChoice
from longhaul.config.settings import Config
from longhaul.schema import Settings

REQUIRED = "<required>"
BOUNDS = {
    "gt": ">",
    "ge": ">=",
    "lt": "<",
    "le": "<=",
    "multiple_of": "multiple of ",
    "min_length": "length>=",
    "max_length": "length<=",
}
# Kinds that carry no `step`, `by` or `name` of their own. The usual kind of experiment needs none.
KINDS = {
    "ExperimentSettings": "",
    "CommandExperiment": "commands",
    "ArrayField": "array",
    "MembersField": "members",
    "RunLengthField": "run_lengths",
    "RasterField": "raster",
    "UserStep": "own",
    "CustomModelSettings": "own",
    "InferSettings": "own",
    "ScanInference": "ptychonn",
    "CrystalInference": "autophasenn",
    "TiledInference": "unet",
}
# The typed settings have these, and a config may not.
REFUSED = (
    "datasets.*.fields.*(array).scale",
    "datasets.*.reference.max_expanded_gb",
    "datasets.*.reference.max_members",
)


class Setting(NamedTuple):
    type: str
    default: Any  # a JSON value, or REQUIRED


def all_settings():
    """By dotted key."""
    found = settings_of(Config)
    # These have become other settings by the time that a config is typed.
    for experiment in ("experiments.*", "experiments.*(commands)"):
        found = _without(found, f"{experiment}.matrix")
        found[f"{experiment}.matrix"] = Setting("map[list[any]]", {})
    found |= settings_of(DatasetChoice, "datasets.*.sabath.")
    found |= settings_of(ModelChoice, "experiments.*(commands).sabath.")
    return dict(sorted(_without(found, *REFUSED).items()))


def settings_of(group, prefix=""):
    """A group of settings has no entry of its own, unless a plain value may take its place."""
    group.model_rebuild()
    found = {}
    for name, field in group.model_fields.items():
        inner = list(_groups(field.annotation))
        if not inner or set(_choices(field.annotation)) - {NoneType} - _holding(field.annotation):
            found[prefix + name] = Setting(_type(field.annotation, field.metadata), _default(field))
        for path, each in inner:
            kind = f"({kind_of(each)})" if inner[1:] and kind_of(each) else ""
            found |= settings_of(each, f"{prefix}{name}{path}{kind}.")
    return found


def kind_of(group):
    if group.__name__ in KINDS:
        return KINDS[group.__name__]
    (tag,) = (group.model_fields[k] for k in ("step", "by", "name") if k in group.model_fields)
    return get_args(tag.annotation)[0]


def _without(found, *keys):
    inside = tuple(f"{key}." for key in keys)
    return {key: each for key, each in found.items() if not f"{key}.".startswith(inside)}


def _choices(annotation):
    if get_origin(annotation) is Annotated:
        return _choices(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [choice for each in get_args(annotation) for choice in _choices(each)]
    return [annotation]


def _holding(annotation):
    """Those of its choices that are groups, or hold some."""
    return {choice for choice in _choices(annotation) if any(_groups(choice))}


def _groups(annotation, path=""):
    for choice in _choices(annotation):
        origin, arguments = get_origin(choice), get_args(choice)
        if origin is dict:
            yield from _groups(arguments[1], f"{path}.*")
        elif origin in (tuple, list):
            for item in arguments:
                yield from _groups(item, f"{path}[]")
        elif isinstance(choice, type) and issubclass(choice, Settings):
            yield path, choice


def _default(field):
    if field.is_required():
        return REQUIRED
    return to_jsonable_python(field.get_default(call_default_factory=True))


def _type(annotation, notes=()):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *notes])
    notes = [inner for note in notes for inner in getattr(note, "metadata", [note])]
    bounds = [
        f"{sign}{getattr(note, name)}"
        for name, sign in BOUNDS.items()
        for note in notes
        if getattr(note, name, None) is not None
    ]
    if origin in (Union, UnionType):
        text = " | ".join(map(_type, arguments))
    elif origin is Literal:
        text = " | ".join(map(repr, arguments))
    elif origin is dict:
        text = f"map[{_type(arguments[1])}]"
    elif origin is tuple and arguments[-1] is not ...:
        text = f"[{', '.join(map(_type, arguments))}]"
    elif origin in (tuple, list):
        text = f"list[{_type(arguments[0])}]"
    elif annotation is NoneType:
        text = "null"
    else:
        text = "group" if any(_groups(annotation)) else annotation.__name__.lower()
    return f"{text}({', '.join(bounds)})" if bounds else text
