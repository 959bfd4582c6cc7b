"""The places at which a model may check or complete the datasets that use its steps."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from longhaul.formats.members import Files
from longhaul.prepare.fields import FieldSource
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import Samples
from longhaul.prepare.splits import Mask, Split
from longhaul.prepare.step import Context, Step

if TYPE_CHECKING:  # Planning imports this module, and these import torch and h5py.
    from longhaul.models.request import Request
    from longhaul.shards import Dataset

# Maps samples' positions (n, 2) to an array with a row for each.
ByPosition = Callable[[NDArray[np.float64]], NDArray[Any]]


class DatasetConfig(Protocol):
    """The settings of a dataset that a model may read."""

    @property
    def fields(self) -> Mapping[str, FieldSource]: ...
    @property
    def prepare(self) -> tuple[Step, ...]: ...
    @property
    def split(self) -> Split | None: ...
    @property
    def geometry(self) -> Geometry: ...


class DatasetHooks:
    """Each method does nothing unless it is overridden.

    A built-in model's hooks see every dataset. A plugin's see those that use one of its steps.
    A method named `…_fault` returns None, or an error message that continues "datasets.NAME …".
    """

    def complete_steps(self, steps: tuple[Step, ...], fields: Collection[str]) -> tuple[Step, ...]:
        """Add any steps that the listed ones imply."""
        return steps

    def order_fault(self, steps: tuple[Step, ...]) -> str | None:
        """Check the order of a dataset's steps, followed by those of an experiment."""
        return None

    def geometry_fault(self, steps: tuple[Step, ...], geometry: Geometry) -> str | None:
        """Check steps, which may be inherited from the training set, against the geometry."""
        return None

    def dataset_fault(self, dataset: DatasetConfig) -> str | None:
        """Check a dataset's settings when the config is loaded."""
        return None

    def check_samples(
        self, dataset: DatasetConfig, files: Files, samples: Samples, splits: dict[str, Mask]
    ) -> None:
        """Raise if the files do not suit the steps. Planning calls it, so read only headers."""

    def complete_origin(self, origin: Origin, steps: tuple[Step, ...], context: Context) -> Origin:
        """Add to what the shards and the trained model record about the samples."""
        return origin

    def held_out_labels(
        self, request: "Request[Any]", fields: Collection[str]
    ) -> ByPosition | None:
        """Labels to score a user's model against, where the test split has none stored."""
        return None

    def unseen_pixels(self, request: "Request[Any]", test: "Dataset") -> ByPosition | None:
        """A mask of the label pixels that a user's model is scored on, where samples overlap."""
        return None
