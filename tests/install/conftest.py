import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from tests.project import Project

TINY = {
    "datasets": {
        "ptychonn": {
            "files": {"scan": {"simulate": {"grid": [16, 12], "step_px": 3, "frame_px": 16}}},
            "prepare": [{"patches": {"image": {"file": "scan", "member": "object"}, "size": 16}}],
            "split": {"gap_px": 4, "val": 0.2},
        }
    },
    "experiments": {"ptychonn": {"model": {"width": 2}, "train": {"epochs": 1}}},
}


class Installation:
    """An environment that borrows this one's libraries, and not its longhaul."""

    def __init__(self, folder):
        self.folder, self.python = folder, str(folder / "bin" / "python")
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        # Python reads no .pth file in a folder that it was led to by another, so the editable
        # install stays out. What lies in this environment itself comes first in any case.
        libraries = [path for path in sys.path if path.endswith("-packages")]
        (self.packages / "borrowed.pth").write_text("\n".join(libraries))

    def pip(self, *arguments):
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
        command = [self.python, "-m", "pip", "install", "--ignore-installed", *options, *arguments]
        subprocess.run(command, check=True, cwd=self.folder, timeout=300)

    def init(self, folder):
        subprocess.run([self.folder / "bin" / "longhaul", "init", folder], check=True, timeout=60)
        (folder / "tiny.yaml").write_text(yaml.safe_dump(TINY))
        return Project(folder)

    def snakemake(self, project, *arguments, **options):
        return project.run("-m", "snakemake", *arguments, program=self.python, **options)


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path / "an env")
