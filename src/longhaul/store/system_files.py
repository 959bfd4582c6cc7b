"""Tells system software, settings and caches from the data files that a user's code reads."""

import glob
import os
import re
import sys
from functools import cache
from pathlib import Path

import longhaul

SYSTEM_FOLDERS = (
    *("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sys"),
    *("/usr/bin", "/usr/lib", "/usr/share", "/usr/local/lib", "/usr/local/share"),
)
# Variables that point to libraries' download and compilation caches, and to certificates.
CACHE_VARIABLES = re.compile(
    r"(HF|TORCH|KERAS|XDG_CACHE|XDG_CONFIG|CUDA|ROCM)_(HOME|PATH)|\w+_CACHE(_DIR)?|MPLCONFIGDIR"
    r"|TORCH_EXTENSIONS_DIR|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|NETRC"
)
# Folder names that hold libraries, wherever they are.
LIBRARY_FOLDERS = re.compile(r"(site|dist)-packages|.+\.(dist|egg)-info|torchinductor_.*")


def is_system_file(path: Path) -> bool:
    """Hidden folders in $HOME count too: they hold caches and credentials, and may link to
    scratch."""
    real = Path(os.path.realpath(path))
    # Data is staged in /dev/shm.
    return not real.is_relative_to("/dev/shm") and (
        any(map(LIBRARY_FOLDERS.fullmatch, real.parts))
        or os.path.abspath(path).startswith(os.path.expanduser("~/."))
        or any(map(real.is_relative_to, _folders()))
    )


@cache
def _folders() -> list[str]:
    caches = [os.environ[name] for name in filter(CACHE_VARIABLES.fullmatch, os.environ)]
    # List subfolders only, since a project may be the root of its own Python environment.
    below = ("bin", "lib", "lib64", "share", "ssl", "etc", "pyvenv.cfg")
    pythons = [f"{prefix}/{name}" for prefix in (sys.prefix, sys.base_prefix) for name in below]
    folders = [*SYSTEM_FOLDERS, *filter(os.path.isabs, caches), *pythons, *longhaul.__path__]
    folders += glob.glob(os.path.join(glob.escape(os.path.expanduser("~")), ".*"))
    return list(map(os.path.realpath, folders))
