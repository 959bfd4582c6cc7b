"""Opening a task's shards as the samples that its experiment sees."""

from pathlib import Path

from threadpoolctl import ThreadpoolController

from longhaul.config.dataset import Recipe
from longhaul.prepare.joining import STARTS
from longhaul.prepare.loading import SteppedDataset
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.shards import Dataset
from longhaul.stages.job import Job


def open_samples(job: Job, split: str | None = None) -> Dataset:
    """The job's input `samples`, with the steps that were left to run while loading."""
    _give_numpy_one_thread()
    folder = job.task("samples").path
    stored = Dataset(folder, split)
    # Not by the manifest, which may be a stranger's: a step can name code to run.
    left = job.task("samples").receipt.settings.get(WHILE_LOADING)
    if not left:
        return stored
    steps = Recipe(prepare=left).prepare
    starts = job.task("samples").receipt.facts.get(STARTS, ())
    return SteppedDataset(folder, split, steps, job.files(), job.threads, starts)


def _give_numpy_one_thread() -> None:
    """For the rest of the job, as in `prepare`.

    Its OpenBLAS rounds a product by the number of threads, which would reach the steps and the
    scores. And beside torch's threads, more only get in the way.
    """
    libraries = ThreadpoolController().select(internal_api="openblas")
    paths = [each["filepath"] for each in libraries.info()]
    numpys = [path for path in paths if "torch" not in "".join(Path(path).parts[-3:-1])]
    libraries.select(filepath=numpys).limit(limits=1)
