"""Keys the environment variables that a user's command or code reads."""

import os
import re
from collections.abc import Iterable, Sequence

from longhaul.schema import checksum
from longhaul.store.redaction import looks_secret

# These describe where a job runs. In a key, they would make each allocation start over.
JOB_VARIABLES = re.compile(
    r"(SLURMD?|SRUN|SBATCH|PBS|LSB|LSF|FLUX|PMIX?|OMPI|NCCL|LONGHAUL|BASH|SSH|XDG)_\w*"
    r"|\w+_(NUM_THREADS|VISIBLE_DEVICES)|MASTER_(ADDR|PORT)|LOCAL_(RANK|WORLD_SIZE)"
    r"|TMPDIR|TMP|HOSTNAME|DISPLAY|(OLD)?PWD|SHLVL|_"
)
# Every command depends on these, whether or not it mentions them.
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
SHELL_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
# In shell arithmetic, a variable needs no $.
ARITHMETIC = re.compile(r"\(\((.{1,200}?)\)\)")


def variable_digests(names: Iterable[str], setup: Sequence[str] = ()) -> dict[str, str]:
    """Returns a digest of each variable that is set here, or by the job's `setup` lines."""
    digests = {}
    for name in sorted(set(names)):
        setting = [line for line in setup if re.search(rf"\b{re.escape(name)}=", line)]
        if (name in os.environ or setting) and not JOB_VARIABLES.fullmatch(name):
            digests[name] = checksum([name, os.environ.get(name), setting])
    return digests


def worth_keying(names: Iterable[str]) -> set[str]:
    """Drops secrets and search paths from auto-detected names: a new token must not rerun work."""
    return {name for name in names if not (looks_secret(name) or name in SEARCH_PATHS)}


def read_by(commands: Iterable[str]) -> set[str]:
    text = "\n".join(commands)
    bare = re.findall(r"[A-Za-z_]\w*", " ".join(ARITHMETIC.findall(text)))
    return worth_keying([*SHELL_VARIABLE.findall(text), *bare])
