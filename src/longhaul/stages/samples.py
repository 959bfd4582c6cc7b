"""Opens a task's shards as the samples that its experiment sees."""

from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import ThreadpoolController

from longhaul.config.dataset import Recipe
from longhaul.job import Job
from longhaul.prepare.joining import STARTS
from longhaul.prepare.loading import SteppedDataset, without_augmentation
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.prepare.step import Step
from longhaul.shards import Dataset


def open_samples(job: Job, split: str | None = None) -> Dataset:
    """The job's input `samples`, with its `while_loading` steps applied as they are read."""
    give_numpy_one_thread()
    folder = job.task("samples").path
    stored = Dataset(folder, split)
    # From the receipt and not the manifest, which may be a stranger's: a step names code to run.
    left = job.task("samples").receipt.settings.get(WHILE_LOADING)
    if not left:
        return stored
    steps: Sequence[Step] = Recipe(prepare=left).prepare
    if (job.description.stage, split) != ("train", "train"):
        steps = without_augmentation(steps, stored.fields)
    starts = job.task("samples").receipt.facts.get(STARTS, ())
    return SteppedDataset(folder, split, steps, job.files(), job.threads, starts)


def give_numpy_one_thread() -> None:
    """Limits NumPy to one thread for the rest of the job, as `prepare` does.

    Its OpenBLAS rounds a product by the number of threads, which would reach the steps and the
    scores. And beside torch's threads, more only get in the way.
    """
    libraries = ThreadpoolController().select(internal_api="openblas")
    paths = [each["filepath"] for each in libraries.info()]
    numpys = [path for path in paths if "torch" not in "".join(Path(path).parts[-3:-1])]
    libraries.select(filepath=numpys).limit(limits=1)
