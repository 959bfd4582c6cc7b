"""Checks what several datasets must have in common for one model to train on all of them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from longhaul.prepare.origin import Origin
from longhaul.prepare.step import UnfitError, describe
from longhaul.shards import Field

# The name of a fact in a join's receipt: the index of each dataset's first sample.
STARTS = "starts"


def joined_origin(origins: Sequence[Origin]) -> Origin:
    """Returns the `Origin` of a model trained on all these datasets, with all their probes."""
    probes = tuple(dict.fromkeys(probe for each in origins for probe in each.probes or ()))
    return origins[0].model_copy(update={"probes": probes or None})


def shared_fields(
    datasets: Mapping[str, Mapping[str, Field]], needed: Collection[str]
) -> dict[str, Field]:
    """Returns the fields that every dataset has, each promoted to a common dtype.

    A field whose shape differs between datasets is dropped, or raises `UnfitError` if it is
    `needed`.
    """
    (first, fields), shared = next(iter(datasets.items())), {}
    for name, field in fields.items():
        if not all(name in each for each in datasets.values()):
            continue
        forms = {dataset: _form(each[name]) for dataset, each in datasets.items()}
        other = next((dataset for dataset in forms if forms[dataset] != forms[first]), None)
        if other is None:
            dtype = np.result_type(*(each[name].dtype for each in datasets.values()))
            shared[name] = Field(dtype, field.shape, field.kind)
        elif name in needed:
            raise UnfitError(
                f"the field {name} is {forms[first]} in {first}, and {forms[other]} in {other}. "
                "Make them alike, by each dataset's own prepare steps"
            )
    return shared


def _form(field: Field) -> str:
    """Describes the properties that must match for two fields to be joined."""
    size = "text" if field.kind == "text" else describe(field.shape)
    return "sparse " * (field.kind == "sparse") + size + " (complex)" * (field.dtype.kind == "c")
