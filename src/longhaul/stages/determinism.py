"""Runs a stage with deterministic kernels alone, or with others too if torch has none for it.

A stage starts in torch's strict mode. If torch refuses an operation, the stage resumes in the mode
that only warns. It does not start in that one, because attention then takes its nondeterministic
kernel although it has a deterministic one.
"""

import gc
import logging
import re
from collections.abc import Callable
from dataclasses import replace

from longhaul import durable
from longhaul.job import Job, Outcome
from longhaul.store.receipt import NONDETERMINISTIC
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

FILE, KIND, VERSION = "nondeterministic.json", "nondeterministic", 1
# Torch raises a plain RuntimeError, which may have passed through the user's code and other ranks.
REFUSAL = re.compile(
    r"([^:\n]{1,200}) does not have a deterministic implementation, but you set"
    r"|not deterministic because it uses (CuBLAS)"
)


def refused_operation(error: Exception) -> str | None:
    found = REFUSAL.search(str(error))
    return (found[1] or found[2]).strip() if found else None


def as_deterministic_as_possible(job: Job, run: Callable[[], Outcome]) -> Outcome:
    """The work folder keeps the operation's name, so later attempts and the receipt have it too."""
    path = job.folder.work / FILE
    if stored := durable.read_json(path):
        operation = unstamp(stored, KIND, VERSION, path)["operation"]
    else:
        try:
            return run()
        except Exception as error:
            if job.options.get("device") is None or not (operation := refused_operation(error)):
                raise
        durable.write_json(path, stamp(KIND, VERSION) | {"operation": operation}, job.guard)
        gc.collect()  # The failed run's tensors may fill the GPU.
    job.options[NONDETERMINISTIC] = note = (
        f"torch has no deterministic kernel for {operation}, so a resumed or repeated run is "
        "equal only to rounding"
    )
    log.warning("%s %s: %s.", job.description.stage, job.description.name, note)
    outcome = run()
    return replace(outcome, rounding=outcome.rounding | {NONDETERMINISTIC: note})
