"""Opens the scan of an `infer` job that reads it from its own files."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from longhaul.config.dataset import Recipe
from longhaul.config.preflight import Preflight
from longhaul.errors import LonghaulError
from longhaul.formats.members import FILE_ROLE, member_name
from longhaul.job import Job, LocalNpz
from longhaul.models.settings import IN_PLACE, MEASURED
from longhaul.preemption import Paused
from longhaul.prepare.in_place import InPlaceDataset, in_blocks
from longhaul.prepare.samples import Samples
from longhaul.prepare.step import Context
from longhaul.stages.prepare import origin_of
from longhaul.stages.samples import give_numpy_one_thread

POLL_S = 0.1


def open_in_place(job: Job) -> tuple[InPlaceDataset, InPlaceDataset | None]:
    """Returns the samples and, if the model asks for them, the samples after fewer steps."""
    give_numpy_one_thread()
    settings, context = job.settings[IN_PLACE], Context(job.files(), {})
    Preflight.model_validate(job.options["preflight"]).run(context.files)
    recipe = Recipe(fields=settings["fields"], prepare=settings["prepare"])
    raw = Samples(recipe.fields, context.files)
    read, origin = in_blocks(raw), origin_of(raw, recipe.fields)
    samples = InPlaceDataset(read, origin, recipe.prepare, context)
    if MEASURED not in settings:
        return samples, None
    return samples, InPlaceDataset(
        read, origin, Recipe(prepare=settings[MEASURED]).prepare, context
    )


@contextmanager
def verifying_archives(job: Job) -> Iterator[None]:
    """Checks the CRCs of each .npz that is read in place, as unpacking would, beside the work."""
    archives = {role: each for role, each in job.inputs.items() if isinstance(each, LocalNpz)}
    if not archives:
        yield
        return
    is_over = threading.Event()

    def stop_if_over() -> None:
        if is_over.is_set():
            raise Paused

    def verify() -> None:
        for role, archive in archives.items():
            for name, array in archive.arrays.items():
                if not array.is_intact(stop_if_over):
                    job.guard()  # It may only have been changed.
                    where = job.files().where(role.removeprefix(FILE_ROLE), member_name(name))
                    raise LonghaulError(f"{where} fails its CRC check. Get an intact copy.")

    def await_verdict() -> None:
        while wait([verdict], POLL_S).not_done:
            if job.preemption.should_stop():
                raise Paused
        verdict.result()

    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(verify)
        try:
            yield
        except LonghaulError:
            job.guard()
            await_verdict()  # Damage may be the cause.
            raise
        else:
            await_verdict()
        finally:
            is_over.set()
