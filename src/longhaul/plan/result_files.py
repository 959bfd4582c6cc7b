"""Which target makes a file in results/, for a command or a rule that names the file."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath

from longhaul.config.messages import suggestion
from longhaul.errors import LonghaulError
from longhaul.plan.experiments import OWN
from longhaul.plan.targets import EXPORT_SUFFIX, Plan
from longhaul.report.manifest import EVENTS
from longhaul.store.results import INDEX, Results


def needed_for(plan: Plan, file: str) -> list[str]:
    """Plan the jobs behind a path within results/, and return their outputs."""
    folder, first, *_ = *PurePath(file).parts, ""
    if not first and (folder in plan.experiments or folder in plan.runs):
        return plan.results(folder)
    if folder in plan.runs and first in plan.runs[folder].names:
        return plan.run_stages(folder, [first])
    if folder in plan.experiments:
        return plan.infer(folder, [first if first in plan.experiments[folder].places else OWN])
    if target := _targets(plan).get(folder):
        return target()
    known = plan.experiments.keys() | plan.runs.keys()
    raise LonghaulError(
        f"{plan.results_folder / file} is from an earlier config: this one has no experiment "
        f"{folder}. {suggestion(folder, known) if known else 'Add it.'}"
    )


def settled_by(plan: Plan, file: str, outputs: list[str]) -> list[str] | None:
    """Those of `needed_for`'s outputs that are up to date, or None if the path may yet change.

    A job that publishes another task in the same folder leaves this path as it is.
    """
    invocation, path = plan.jobs.invocation, plan.results_folder / file
    done = [output for output in outputs if output not in invocation.pending]
    if not path.exists():
        return None
    if done == outputs:
        return done
    folder, *within = PurePath(file).parts
    files = Results(plan.results_folder / folder).keys_by_file() if within else {}
    keys = {key for each, key in files.items() if each.is_relative_to(path)}
    published = {
        invocation.jobs[each].options.get("key") for each in done if each in invocation.jobs
    }
    return done if keys and keys <= published else None


def knows(plan: Plan, file: str) -> bool:
    """Whether the file is in a folder that this config publishes to."""
    return PurePath(file).parts[0] in _targets(plan)


def result_folders(plan: Plan) -> list[str]:
    """This config's, and those of earlier ones, whose files must not pass for current results."""
    earlier = (index.parent.name for index in plan.results_folder.glob(f"*/{INDEX}"))
    return sorted({*_targets(plan), *earlier})


def is_published(plan: Plan, file: str) -> bool:
    """Whether longhaul has put the file there, or publishes in the folder of that name."""
    folder, *within = PurePath(file).parts
    places = [
        *(plan.runs[folder].names if folder in plan.runs else ()),
        *(plan.experiments[folder].places if folder in plan.experiments else ()),
    ]
    if folder == EVENTS or "/".join(within) in ("", *places):
        return True
    path, files = plan.results_folder / file, Results(plan.results_folder / folder).files
    return path in files or (path.is_dir() and any(each.is_relative_to(path) for each in files))


def _targets(plan: Plan) -> dict[str, Callable[[], list[str]]]:
    """By folder."""
    return {
        EVENTS: plan.report,
        **{name + EXPORT_SUFFIX: partial(plan.export, name) for name in plan.datasets},
        **{
            folder.name: partial(plan.labels, name)
            for name, tasks in plan.datasets.items()
            for folder in tasks.step_folders
        },
        **{name: partial(plan.run, name) for name in plan.runs},
        **{name: partial(plan.infer, name) for name in plan.experiments},
    }
