"""What has to happen before a rule of the user's own can read a file in results/."""

import os
from pathlib import PurePath

from longhaul.config.messages import suggestion
from longhaul.errors import LonghaulError
from longhaul.plan.datasets import LABELS_SUFFIX
from longhaul.plan.targets import EXPORT_SUFFIX, Plan

# These need no inference.
OF_TRAINING = {"model.pt", "last.pt", "history.csv"}


def needed_for(plan: Plan, name: str) -> list[str]:
    """The files to ask Snakemake for. `name` is a path within results/."""
    folder, *rest = PurePath(name).parts
    if folder in plan.runs and rest and rest[0] in plan.runs[folder].names:
        return plan.run(folder)
    if folder in plan.experiments:
        return plan.train(folder) if "/".join(rest) in OF_TRAINING else plan.infer(folder)
    if folder in plan.runs:
        return plan.run(folder)
    if folder.endswith(EXPORT_SUFFIX) and folder.removesuffix(EXPORT_SUFFIX) in plan.datasets:
        return plan.export(folder.removesuffix(EXPORT_SUFFIX))
    if folder.endswith(LABELS_SUFFIX) and folder.removesuffix(LABELS_SUFFIX) in plan.datasets:
        return plan.labels(folder.removesuffix(LABELS_SUFFIX))
    if not rest and "." in folder:
        return plan.report()
    known = plan.experiments.keys() | plan.runs.keys()
    cure = suggestion(folder, known) if known else "Add it."
    raise LonghaulError(f"result({name!r}) names {folder}, which is no experiment. {cure}")


def is_current(link: str, file: str) -> bool:
    """Whether the link leads to the file, and was made since the file last was."""
    try:
        return os.readlink(link) == file and os.lstat(link).st_mtime >= os.stat(file).st_mtime
    except OSError:
        return False
