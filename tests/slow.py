"""Which tests `make check` leaves out. All others are unit tests, and may not start Snakemake.

A test is slow if it starts Snakemake, runs a pipeline's stages from end to end, fuzzes, or
otherwise takes more than about a second. It is slow in any of three ways: its file is listed here,
it uses one of these fixtures, or it is marked `@pytest.mark.slow`.
"""

from fnmatch import fnmatch

# Patterns of paths below tests/.
FILES = (
    "*/test_fuzz*",
    "*/test_limits.py",
    "cluster/test_script.py",
    "config/test_classes.py",
    "config/test_matrix.py",
    "crash/*",
    "fetch/test_fsspec.py",
    "formats/test_links.py",
    "formats/test_matlab.py",
    "install/test_module.py",
    "install/test_wheel.py",
    "loader/test_node_copy.py",
    "loader/test_preload.py",
    "loader/test_tensors.py",
    "maintenance/test_any_order.py",
    "maintenance/test_staleness.py",
    "maintenance/test_ownership.py",
    "manual/test_commands.py",
    "models/test_cdtools_engine.py",
    "models/test_checked_pictures.py",
    "models/test_crystal_solving.py",
    "models/test_measured_crystals.py",
    "models/test_reconstruction.py",
    "onnx_export/*",
    "plugins/test_plugins.py",
    "prepare/test_folders.py",
    "prepare/test_placements.py",
    "prepare/test_scans.py",
    "release/*",
    "report/test_any_results.py",
    "report/test_in_a_browser.py",
    "report/test_own_stages.py",
    "report/test_table.py",
    "shards/test_fields.py",
    "shards/test_forged.py",
    "shards/test_revisions.py",
    "shards/test_write.py",
    "stages/test_git.py",
    "stages/test_keys.py",
    "stages/test_manual.py",
    "stages/test_preemption.py",
    "stages/test_run.py",
    "stages/test_secrets.py",
    "stages/test_success.py",
    "training/test_deepcam.py",
    "training/test_distributed.py",
    "training/test_fast_paths.py",
    "training/test_loop.py",
    "training/test_recipe.py",
    "training/test_sampling.py",
    "training/test_schnet.py",
    "usercode/test_bad_code.py",
    "usercode/test_graphs.py",
    "usercode/test_models.py",
    "usercode/test_outputs.py",
    "usercode/test_page.py",
    "usercode/test_recipes.py",
    "usercode/test_samples.py",
    "usercode/test_tutorial.py",
    "usercode/test_untracked.py",
    "workflow/*",
)
# Public data sets, the SLURM cluster, and projects whose stages have been run.
FIXTURES = {"real_data", "new_cluster", "ready", "original"}


def is_slow(path, fixtures):
    return any(fnmatch(path, pattern) for pattern in FILES) or not FIXTURES.isdisjoint(fixtures)
