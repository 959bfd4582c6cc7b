"""Loads the project in this folder as Snakemake would, for commands that start no job."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.maintenance.gc_roots import ConfigSource
from longhaul.plan.invocation import Invocation
from longhaul.plan.selection import Target, TaskCollector, select_targets
from longhaul.plan.targets import Plan
from longhaul.store.digests import DIGESTS, cache_in_memory_only
from longhaul.store.folders import Store
from longhaul.store.results import INDEX

CONFIG = Path("config", "config.yaml")
STATE = Path(".snakemake", "longhaul")


class Project:
    def __init__(self, config_source: ConfigSource, state: Path = STATE) -> None:
        # A user's own Snakefile may keep its config elsewhere.
        if not (CONFIG.exists() or config_source.files or config_source.overrides):
            raise LonghaulError(
                f"There is no {CONFIG} in {Path.cwd()}. Run this in the project's folder, or name "
                "the config with --configfile, or only the store with --config store=FOLDER."
            )
        files = [*([CONFIG] if CONFIG.exists() else []), *config_source.files]
        config = load_config(files, config_source.overrides)
        cache_in_memory_only(state / DIGESTS)
        self.config_source, self.state = config_source, state
        self.root = Path(config.store).expanduser()
        self._results = Path(config.results).expanduser()
        self.plan = Plan(config, Invocation(state, dry_run=True))

    def results_folders(self) -> list[Path]:
        """The folders in results/ that hold published tasks, from any config."""
        indexes = [*self._results.glob(INDEX), *self._results.glob(f"*/{INDEX}")]
        return sorted(index.parent for index in indexes)

    def tasks_for(self, targets: Sequence[str]) -> TaskCollector:
        return self.tasks_for_targets(select_targets(self.plan, targets))

    def tasks_for_targets(self, targets: Iterable[Target]) -> TaskCollector:
        return TaskCollector(Store(self.root)).by(self.plan, targets)
