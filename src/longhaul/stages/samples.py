"""Opening a task's shards as the samples that its experiment sees."""

from pathlib import Path

from threadpoolctl import ThreadpoolController

from longhaul.config.dataset import Recipe
from longhaul.prepare.loading import SteppedDataset
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.shards import Dataset
from longhaul.stages.job import Job


def open_samples(job: Job, split: str | None = None) -> Dataset:
    """The job's input `samples`, with the steps that were left to run while loading."""
    folder = job.task("samples").path
    stored = Dataset(folder, split)
    # Not by the manifest, which may be a stranger's: a step can name code to run.
    left = job.task("samples").receipt.settings.get(WHILE_LOADING)
    if not left:
        return stored
    # NumPy's OpenBLAS gets one thread, as in `prepare`: beside torch's, more only get in the way.
    libraries = ThreadpoolController().select(internal_api="openblas")
    paths = [each["filepath"] for each in libraries.info()]
    numpys = [path for path in paths if "torch" not in "".join(Path(path).parts[-3:-1])]
    libraries.select(filepath=numpys).limit(limits=1)
    steps = Recipe(prepare=left).prepare
    return SteppedDataset(folder, split, steps, job.files(), job.threads)
