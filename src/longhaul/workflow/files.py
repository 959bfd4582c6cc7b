"""The paths that the rules declare as outputs and logs."""

import re
from collections.abc import Iterable
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.plan.invocation import Invocation
from longhaul.plan.result_files import result_folders
from longhaul.plan.targets import Plan
from longhaul.workflow.adapter import Snakemake, unprefixed

# Snakemake takes these for a wildcard and a path variable, and has no way to escape them.
NOT_A_PATH = re.compile(r"[{}]|<\w+>")


class Files:
    def __init__(self, snakemake: Snakemake, plan: Plan, invocation: Invocation) -> None:
        self._snakemake, self._plan, self._receipts = snakemake, plan, invocation.receipts
        self._logs = invocation.state / "logs" / snakemake.module
        # The folders in results/ that longhaul publishes to.
        self.folders = result_folders(plan)
        self._can_name_results = not NOT_A_PATH.search(str(plan.results_folder))

    def receipt(self, stage: str) -> Any:
        """The output of a stage's rule: the project's copy of the receipt in the store."""
        # A wildcard without a constraint would take a user's global one of the same name.
        return self._snakemake.managed(f"{self._receipts}/{stage}/{{task,[^/]+}}.json")

    def flag(self, name: str) -> Any:
        """The first output of a rule that writes to results/: an empty file."""
        return self._snakemake.managed(self.flag_path(name))

    def flag_path(self, name: str) -> str:
        return f"{self._receipts}/{name}.done"

    def log(self, name: str) -> Any:
        """For a task, the job makes this a link to the log in the store."""
        return unprefixed(f"{self._logs}/{name}.log")

    def published(self, name: str) -> Any:
        """A file in results/ as an output, unless Snakemake cannot spell its path."""
        path = str(self._plan.results_folder / name)
        return self._snakemake.managed(path) if self._can_name_results else []

    def any_published(self) -> Any:
        return self.published("{file}") or self.flag("undeclared/{file}")

    def path_in_results(self, wildcards: Any) -> str:
        return str(self._plan.results_folder / wildcards.file)

    def result(self, name: str) -> str:
        """A file in results/ as an input of a user's rule. `name` may have wildcards."""
        if not self._can_name_results:
            raise LonghaulError(
                f"A rule cannot read from {self._plan.results_folder}, since Snakemake would take "
                "part of that for a wildcard. Set `results` to a path without {…} and <…>."
            )
        return str(self._plan.results_folder / name)

    @property
    def experiments(self) -> str:
        """A wildcard constraint: the experiments that have a model."""
        return _any_of(self._plan.experiments)

    @property
    def places(self) -> str:
        """A wildcard constraint: `experiment` or `experiment/dataset`, for each inference."""
        return _any_of(self._plan.inferences())

    @property
    def in_results(self) -> str:
        """A wildcard constraint: any path in a folder that longhaul publishes to."""
        return f"(?:{_any_of(self.folders)})/.+"


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names)) or "(?!)"
