"""The project in this folder, read as Snakemake reads it, by a command that starts no job."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.plan.asking import Asked, Target, chosen
from longhaul.plan.targets import Plan
from longhaul.store.digests import DIGESTS, remember_in_this_process_only
from longhaul.store.folders import Store
from longhaul.store.results import INDEX
from longhaul.upkeep.naming import Variant

CONFIG = Path("config", "config.yaml")
STATE = Path(".snakemake", "longhaul")


class Project:
    def __init__(self, variant: Variant, state: Path = STATE) -> None:
        # Someone's own Snakefile may keep its config elsewhere.
        if not (CONFIG.exists() or variant.files or variant.overrides):
            raise LonghaulError(
                f"There is no {CONFIG} in {Path.cwd()}. Run this in the project's folder, or name "
                "the config with --configfile, or only the store with --config store=FOLDER."
            )
        files = [*([CONFIG] if CONFIG.exists() else []), *variant.files]
        config = load_config(files, variant.overrides)
        remember_in_this_process_only(state / DIGESTS)
        self.variant, self.state = variant, state
        self.root = Path(config.store).expanduser()
        self._results = Path(config.results).expanduser()
        self.plan = Plan(config, state, dry_run=True)

    def results_folders(self) -> list[Path]:
        """Those that show tasks, of whichever config."""
        indexes = [*self._results.glob(INDEX), *self._results.glob(f"*/{INDEX}")]
        return sorted(index.parent for index in indexes)

    def asked(self, targets: Sequence[str]) -> Asked:
        return self.asked_by(chosen(self.plan, targets))

    def asked_by(self, targets: Iterable[Target]) -> Asked:
        return Asked(Store(self.root)).by(self.plan, targets)
