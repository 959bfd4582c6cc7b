"""The rest of the package knows models and stages only by their declarations."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

import longhaul
from longhaul import registry
from longhaul.importing import import_object
from longhaul.models import plugins
from longhaul.plan.selection import with_upstream
from longhaul.stage import BUILT_IN
from tests import scans
from tests.planned import Planned
from tests.project import REPOSITORY

PACKAGE = Path(longhaul.__file__).parent
GENERAL = [
    "plan", "config", "stages", "trained.py", "cli/exporting", "report", "training", "store",
    "cluster", "maintenance", "models/custom", "models/*.py", "registry.py", "stage.py", "job.py",
]  # fmt: skip


@pytest.mark.parametrize("part", GENERAL)
def test_general_code_names_no_built_in_model_or_stage_of_one(part):
    specs = [spec for spec in registry.built_in_models().values() if spec.name != "custom"]
    names = [name for spec in specs for name in (spec.name, *(s.name for s in spec.stages))]
    names += [r"models\.custom", "CustomModel"] * (part != "models/custom")
    pattern = re.compile(rf"\b({'|'.join(names)})\b", re.IGNORECASE)
    found = [*PACKAGE.glob(part), *PACKAGE.glob(f"{part}/**/*")]
    files = [path for path in found if path.suffix in (".py", ".html", ".css", ".js")]
    assert files
    assert [path.name for path in files if pattern.search(path.read_text())] == []


def test_every_function_that_a_declaration_names_exists():
    names = [stage.run for stage in registry.stages().values()]
    for spec in registry.built_in_models().values():
        names += [spec.build, spec.infer, *filter(None, [spec.export]), *spec.migrations.values()]
    assert all(callable(import_object(name)) for name in names)


def test_tasks_have_the_inputs_and_settings_that_their_stages_declare(tmp_path):
    config = scans.miniature({"url": "https://example.org/scan.npz"})
    tasks = with_upstream([Planned(tmp_path, config).plan().experiments["star"].infer(".")])
    assert {"decompress", "reconstruct", "shard", "train"} <= {task.stage for task in tasks}
    for task in tasks:
        stage = registry.stage(task.stage)
        assert all(any(fnmatch(role, each) for each in stage.inputs) for role in task.inputs)
        if stage.settings:
            import_object(stage.settings).model_validate(task.settings)


def test_no_plugin_can_take_the_name_of_a_rule():
    """Snakemake would refuse the whole workflow, even in a project that does not use the plugin."""
    files = [REPOSITORY / "Snakefile", *REPOSITORY.glob("rules/*.smk")]
    rules = {name for file in files for name in re.findall(r"rule (\w+):", file.read_text())}
    assert "train" in rules
    assert {*filter(plugins.STAGE_NAME.fullmatch, rules)} <= {*BUILT_IN, *plugins.RESERVED}
