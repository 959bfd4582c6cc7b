"""Reading longhaul's config as Snakemake was given it."""

from pathlib import Path
from typing import Any

from longhaul.cluster.submitted import as_submitted
from longhaul.config.layers import layer_of
from longhaul.config.load import config_of, load_config, refuse_unread
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError
from longhaul.maintenance.project import CONFIG
from longhaul.workflow.adapter import Snakemake


def read_config(snakemake: Snakemake, config: dict[str, Any]) -> Config:
    """`config` is Snakemake's own, which counts only if a `module` directive has passed it."""
    try:
        if snakemake.has_module_config:
            read = config_of([layer_of(f"The config of module {snakemake.module}", config)])
        else:
            files = [CONFIG, *snakemake.config_files]
            refuse_unread(() if snakemake.module else snakemake.all_config_files, files)
            read = load_config(as_submitted(files), snakemake.config_overrides)
    except LonghaulError:
        if snakemake.is_main_process:
            raise
        # A remote job reads the Snakefile again, but takes all that it needs from its description.
        # So a later edit to the config must not break it.
        return Config()
    folders = {key: str(Path(getattr(read, key)).expanduser()) for key in ("store", "results")}
    return read.model_copy(update={key: snakemake.prefixed(path) for key, path in folders.items()})
