"""Compares the experiments of the project in the current folder. It runs and writes nothing."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from longhaul.errors import LonghaulError
from longhaul.maintenance.dry_run import reasons_to_run
from longhaul.maintenance.gc_roots import ConfigSource
from longhaul.maintenance.project import Project
from longhaul.plan.task import Task
from longhaul.report.study import gather
from longhaul.report.table import Table, averaged, table_of
from longhaul.store.folders import Store

if TYPE_CHECKING:
    import pandas

__all__ = ["table"]

log = logging.getLogger(__name__)

NAMES_SHOWN = 8
File = str | os.PathLike[str]


def table(
    *targets: str, configfile: File | Sequence[File] = (), each: bool = False
) -> "pandas.DataFrame":
    """What `longhaul table` shows, indexed by experiment. `each` turns off the averaging."""
    import pandas

    files = [configfile] if isinstance(configfile, str | os.PathLike) else configfile
    project = Project(ConfigSource([os.fspath(file) for file in files]))
    values = current_table(project, targets, each=each).as_values()
    return pandas.DataFrame(values).set_index("experiment")


def current_table(project: Project, targets: Sequence[str], *, each: bool) -> Table:
    """Of the experiments for which Snakemake would run nothing. A warning names the others."""
    store, report = Store(project.root), project.plan.report_plan
    needed = {(t.name, t.key) for t in project.tasks_for(targets).needed if isinstance(t, Task)}
    asked = report.results_among(needed)
    if not asked:
        raise LonghaulError(
            f"{' '.join(targets) or 'The config'} has no experiment. Name a target such as "
            "infer_NAME, or the file that defines it with --configfile."
        )
    by_state = defaultdict(list)
    for name, places in asked.items():
        tasks = [task for place in places.values() for task in place]
        # A task can be in the store and still be outdated, or have failed its success check.
        is_stored = all(store.folder(t.stage, t.name, t.key).finished() for t in tasks)
        by_state[is_stored and not reasons_to_run(tasks, store)].append(name)
    if left_out := by_state[False]:
        log.warning(
            "Not finished with the current config: %s. `longhaul status` says why. For trainings "
            "without their inference, name the target train_NAME.",
            _some(left_out),
        )
    outline = report.outline_of({name: asked[name] for name in by_state[True]})
    study = gather(outline, store, project.state, report.earlier_records, with_figures=False)
    if warned := [result.title for result in study.results if result.warnings]:
        log.warning("These results have warnings, which the report shows: %s.", _some(warned))
    whole = table_of(study)
    return whole if each else averaged(study, whole) or whole


def _some(names: Sequence[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
