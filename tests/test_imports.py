"""Imports point one way."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import longhaul

PACKAGE = Path(longhaul.__file__).parent
# Each may import only those before it.
ORDER = [
    "errors", "importing", "paths", "durable", "hashing", "preemption", "slurm", "progress",
    "cgroups", "cpus",
    "shards", "schema", "tables", "stage", "store", "usercode", "fetch", "formats", "job", "loader",
    "prepare", "training", "report", "models", "plugin", "registry", "config", "trained", "plan",
    "cluster", "stages", "maintenance", "compare", "watch", "cli", "workflow",
]  # fmt: skip


def imports(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_every_part_of_the_package_has_a_place_in_the_order():
    parts = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert parts == set(ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_earlier_ones(part):
    names = list(imports(part))
    ours = {inner for top, *rest in names if top == "longhaul" for inner in rest[:1]}
    assert ours - set(longhaul.__all__) <= set(ORDER[: ORDER.index(part) + 1])


def test_only_the_adapter_imports_snakemake():
    pattern = re.compile(r"^ *(from|import) snakemake", re.MULTILINE)
    found = [path for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())]
    assert found == [PACKAGE / "workflow" / "adapter.py"]


@pytest.mark.slow
def test_the_library_imports_torch_only_when_it_is_asked_for_tensors():
    script = (
        "import sys; from longhaul.shards import *; from longhaul.loader import *\n"
        "list(Loader(preload([1, 2, 3]), 2)); assert 'torch' not in sys.modules\n"
        "from longhaul.loader import TorchDataset; assert 'torch' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
