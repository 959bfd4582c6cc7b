"""A step that needs the whole dataset at once, and so runs as a stage of its own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from longhaul.formats.members import Files
from longhaul.job import Job
from longhaul.models.hooks import DatasetConfig
from longhaul.preemption import Paused
from longhaul.prepare.samples import IDENTITY, Batch, Samples
from longhaul.prepare.splits import Mask, Population, Split, split_masks, train_or_val
from longhaul.prepare.step import AddingStep, Context, Step, Transform, chain
from longhaul.stage import Stage

# Reading a job's settings takes `longhaul.config`, which a model cannot import. So this function
# reads them, and then calls the stage's own with a `StepJob`.
RUNNER = "longhaul.stages.model_stage:run"
SETTINGS = "longhaul.config.preflight:Preflight"


@dataclass(frozen=True)
class StepTask:
    """A task that a step asks for. Its fields, steps and split are in its key."""

    fields: Collection[str]  # those of the dataset that it reads
    steps: tuple[Step, ...]  # the steps that its samples go through, and last the step itself
    split: Split | None = None  # if given, the test split is kept from it
    name_suffix: str = ""  # tells it from the step's other tasks
    device: str = "cpu"  # or "cuda", or "auto"
    work: tuple[int, str] | None = None  # an amount and its unit, for the report's timings


class StageStep(Step):
    """It leaves the samples unchanged. Later steps read its outputs, to make labels for example.

    Those steps list `ROLE` in their `tasks()`, and find the folder in `context.tasks[ROLE]`.
    """

    # Its `run` function takes a `StepJob`, and returns an `Outcome`.
    STAGE: ClassVar[Stage]
    ROLE: ClassVar[str]
    # An output that is copied beside each inference's results, so that the report shows it.
    FIGURE: ClassVar[str | None] = None
    # Positions are converted to the pixels that frames have at this point in the list.
    DEFINES_PIXEL_SIZE: ClassVar[bool] = False

    @property
    def stands_alone(self) -> bool:
        return False

    def task(self, dataset: DatasetConfig) -> StepTask:
        """By default it reads all fields, after the earlier steps, without the test split."""
        before = dataset.prepare[: dataset.prepare.index(self)]
        steps = (step for step in before if not isinstance(step, StageStep | AddingStep))
        return StepTask(dataset.fields, (*steps, self), dataset.split)

    def scoring_tasks(self, dataset: DatasetConfig) -> dict[str, StepTask]:
        """Tasks that only inference reads, by their role in `request.tasks`."""
        return {}


S = TypeVar("S", bound=StageStep)


@dataclass(frozen=True)
class StepJob(Generic[S]):
    """What the stage of a step is given."""

    job: Job
    step: S
    files: Files
    samples: Samples  # before any step, and including the test split
    earlier_steps: tuple[Step, ...]
    split: Split | None

    def transform(self) -> Transform:
        """Runs the earlier steps on a batch."""
        return chain(self.earlier_steps, Context(self.files, self.job.task_folders()))

    def usable(self) -> Mask:
        """Which samples it may use: those of the training and validation splits."""
        if self.split is None:
            return np.ones(self.samples.count, bool)
        population = Population(self.samples.grid, self.samples.count, self.samples.positions())
        return train_or_val(split_masks(self.files.dataset, self.split, population))

    def batches(self) -> Iterator[Batch]:
        """The usable samples, after the earlier steps. Raises `Paused` if the job has to stop."""
        from longhaul.prepare.parts import samples_per_batch  # It imports h5py.

        transform, usable = self.transform(), self.usable()
        size = samples_per_batch(self.samples.bytes_each)
        for start in range(0, len(usable), size):
            if self.job.preemption.should_stop():
                raise Paused
            stop = min(start + size, len(usable))
            if (rows := usable[start:stop]).any():
                batch = self.samples.read(start, stop)
                batch = batch | {IDENTITY: np.arange(start, stop, dtype=np.uint64)}
                yield transform({name: values[rows] for name, values in batch.items()})
