"""The variables of the environment that a user's command or code reads, as part of a key."""

import os
import re
from collections.abc import Iterable, Sequence

from longhaul.schema import checksum
from longhaul.store.redaction import looks_secret

# They say where a job runs. In a key, they would have each allocation start over.
OF_THE_JOB = re.compile(
    r"(SLURMD?|SRUN|SBATCH|PBS|LSB|LSF|FLUX|PMIX?|OMPI|NCCL|LONGHAUL|BASH|SSH|XDG)_\w*"
    r"|\w+_(NUM_THREADS|VISIBLE_DEVICES)|MASTER_(ADDR|PORT)|LOCAL_(RANK|WORLD_SIZE)"
    r"|TMPDIR|TMP|HOSTNAME|DISPLAY|(OLD)?PWD|SHLVL|_"
)
# Every command goes by these, whether or not it names them.
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
IN_A_COMMAND = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
# Where a variable needs no $.
ARITHMETIC = re.compile(r"\(\((.{1,200}?)\)\)")


def variable_digests(names: Iterable[str], setup: Sequence[str] = ()) -> dict[str, str]:
    """Of those that are set: here, or by the `setup` lines that a job runs first."""
    digests = {}
    for name in sorted(set(names)):
        setting = [line for line in setup if re.search(rf"\b{re.escape(name)}=", line)]
        if (name in os.environ or setting) and not OF_THE_JOB.fullmatch(name):
            digests[name] = checksum([name, os.environ.get(name), setting])
    return digests


def worth_keying(names: Iterable[str]) -> set[str]:
    """Of names that were only found in a text. A new token must not repeat a week's work."""
    return {name for name in names if not (looks_secret(name) or name in SEARCH_PATHS)}


def read_by(commands: Iterable[str]) -> set[str]:
    text = "\n".join(commands)
    bare = re.findall(r"[A-Za-z_]\w*", " ".join(ARITHMETIC.findall(text)))
    return worth_keying([*IN_A_COMMAND.findall(text), *bare])
