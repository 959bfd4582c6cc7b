"""The conda environments in envs/."""

import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from longhaul.maintenance.doctor.environment import NOT_FOR_JOBS
from tests.project import REPOSITORY

CONDA_NAMES = {"matplotlib-base": "matplotlib", "pytorch-cpu": "torch"}


@pytest.mark.parametrize("name", ["cpu", "cuda", "cuda12", "rocm"])
def test_an_environment_has_every_library_and_allows_none_below_its_lower_bound(name):
    *conda, pip = yaml.safe_load((REPOSITORY / "envs" / f"{name}.yaml").read_text())["dependencies"]
    lines = [line if ">" in line else line.replace("=", "==") for line in conda]
    lines += [line for line in pip["pip"] if not line.startswith("--")]
    listed = {CONDA_NAMES.get(each.name, each.name): each for each in map(Requirement, lines)}
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    for required in map(Requirement, project["dependencies"]):
        if not required.name.startswith(NOT_FOR_JOBS):
            (lowest,) = (s.version for s in listed[required.name].specifier if s.operator != "<")
            assert lowest in required.specifier, required
