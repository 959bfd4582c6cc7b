"""Runs `resources.setup`, the shell lines that prepare a job's environment."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from longhaul.errors import LonghaulError
from longhaul.importing import import_module
from longhaul.store.description import Description
from longhaul.store.logs import last_lines
from longhaul.store.redaction import without_secrets

LINES_SUFFIX, OUTPUT_SUFFIX = ".setup", ".setup-output"
# Tells a job that the lines have been run, and how that ended.
OPTION, DONE, FAILED = "--setup", "done", "failed"
STOPPED_BY = ("SIGINT", "SIGTERM", "SIGHUP")
# A config that is written for a cluster must still run on a laptop.
WITHOUT_MODULES = """\
if ! type module &>/dev/null; then
    module() { echo "resources.setup: skipped 'module $*', as this machine has no modules." >&2; }
    ml() { module "$@"; }
fi"""


def lines_of(job: Description) -> list[str]:
    """A stage that is never submitted to a cluster runs none, under any executor."""
    lines = job.schedule.get("resources", {}).get("setup") if job.key else None
    return lines if lines and not import_module("longhaul.registry").stage(job.stage).local else []


def write_lines(setup: Sequence[str], path: Path) -> None:
    """The lines go in a private file, since they may export a token and a script can be seen."""
    path.touch(0o600)
    path.write_bytes(os.fsencode("\n".join([*setup, ""])))


def finding_modules(setup: Sequence[str]) -> list[str]:
    """The `module` command is a shell function, which only a login shell is sure to have."""
    uses = any(re.search(r"(?:^|[;&|])\s*(?:module|ml)\b", line, re.MULTILINE) for line in setup)
    return ["type module &>/dev/null || source /etc/profile"] if uses else []


def sourcing(setup: Sequence[str], lines: Path) -> list[str]:
    """The start of a script that runs the lines outside a SLURM job. It stops at a failure."""
    # /etc/profile may replace PATH, as Debian's does, so it is read only if it brings modules.
    has_modules = "(source /etc/profile; type module) &>/dev/null"
    modules = [f"if {has_modules}; then {line}; fi" for line in finding_modules(setup)]
    return [*modules, WITHOUT_MODULES, "set -e", f"source {shlex.quote(os.path.abspath(lines))}"]


def restart_after(setup: Sequence[str], description: Path, arguments: Sequence[str]) -> NoReturn:
    """Replace this process by bash, which runs the lines and then the job with these arguments.

    The process keeps its id, so the executor's signals still reach the job.
    """
    lines, output = description.with_suffix(LINES_SUFFIX), description.with_suffix(OUTPUT_SUFFIX)
    write_lines(setup, lines)
    write_lines((), output)
    again = f"exec {shlex.join([sys.executable, *sys.argv[:2], *arguments, OPTION])}"
    *before, source = sourcing(setup, lines)
    traps = {"EXIT": FAILED} | {name: name for name in STOPPED_BY}
    script = [
        *(f"trap {shlex.quote(f'{again} {how} >&8 2>&9')} {on}" for on, how in traps.items()),
        "exec 8>&1 9>&2",
        *before,
        f"{source} &>{shlex.quote(os.path.abspath(output))}",
        f"{again} {DONE} 8>&- 9>&-",
    ]
    # Python ignores this signal, and a pipeline such as `yes | head` would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp("bash", ["bash", "-c", "\n".join(script)])


def report(ending: str, description: Path, title: str) -> None:
    """After `restart_after`: pass on what the lines printed, or raise if one has failed."""
    output = description.with_suffix(OUTPUT_SUFFIX)
    if ending == FAILED:
        raise LonghaulError(
            f"{title}: a line of resources.setup failed. Correct it or, if it is "
            f"only for a cluster, move it to that profile's `precommand`.{last_lines(output)}"
        )
    sys.stderr.write(without_secrets(output.read_text("utf-8", "replace")))
