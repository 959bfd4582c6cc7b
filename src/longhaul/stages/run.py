"""One of a user's own stages: its commands in turn, each as often as it asks to be run."""

import logging
import math
import os
import re
import signal
from functools import partial

from longhaul.cluster.clock import TIME
from longhaul.cluster.request import AGAIN
from longhaul.config import placeholders as names
from longhaul.errors import LonghaulError
from longhaul.pacing import Paused
from longhaul.plan.runs import AFTER, GIT
from longhaul.schema import checksum
from longhaul.stages.commands.additions import Additions
from longhaul.stages.commands.inputs import Untouched, copy_code, path_of
from longhaul.stages.commands.named_files import NamedFiles
from longhaul.stages.commands.quoting import Value, script
from longhaul.stages.commands.shell import Shell, ending
from longhaul.stages.commands.workspace import Workspace
from longhaul.stages.job import Job, Outcome
from longhaul.store.allocations import IDLE_LIMIT
from longhaul.store.redaction import redacted_command
from longhaul.store.variables import variable_digests

log = logging.getLogger(__name__)

KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def run(job: Job) -> Outcome:
    _require_variables_as_planned(job)
    commands, params = job.settings["command"], job.settings.get("params", {})
    shell, untouched = Shell(job, job.options["save_s"], commands), Untouched(job)
    additions, named_files = Additions(job), NamedFiles(job, commands)
    commit = job.task(GIT).receipt.facts["commit"] if GIT in job.inputs else None
    # Two checkouts of a commit differ in git's own files.
    read = {role: each.digest for role, each in job.inputs.items() if role not in (AFTER, GIT)}
    fill = partial(copy_code, job, job.settings.get(names.CODE))
    space = Workspace(job, checksum([read, commit]), fill, starts_over=named_files.has_changed)
    named_files.look()
    job.pace.begin(space.progress, "checkpoints")
    values: dict[str, Value] = {
        names.FOLDER: str(space.folder),
        names.CODE: str(space.code),
        names.THREADS: str(job.threads),
    }
    values |= {f"{names.PARAMS}.{k}": value for k, value in params.items()}
    values |= {role: str(path_of(job, role, how)) for role, how in job.options["seen_as"].items()}
    log.info("Its output goes to %s.", job.folder.log)
    space.make_ready()
    try:
        while space.command < len(commands):
            _see_through(job, shell, space, values, named_files)
    except (Paused, LonghaulError) as stop:
        # One that is paused may need them to go on.
        if not isinstance(stop, Paused):
            additions.take_away()
        untouched.check(job.options["label"], space.abandon)
        raise
    additions.take_away()
    untouched.check(job.options["label"], space.abandon)
    facts = {"commit": commit} if commit else {}
    return Outcome(dict.fromkeys(space.outputs()), facts, named_files.for_the_receipt)


def _require_variables_as_planned(job: Job) -> None:
    """What `setup` does to them, as by loading a module, only the job can see."""
    planned = job.settings.get("environment", {})
    if not job.description.schedule.get("resources", {}).get("setup"):
        now = variable_digests(planned)
        if changed := [name for name in planned if planned[name] != now.get(name)]:
            raise LonghaulError(
                f"{job.options['label']} reads ${changed[0]}, which is not in its job as it was "
                "where the command was typed. Give `env` its value or, to leave it out of the key, "
                "list it in `untracked`."
            )


def _see_through(
    job: Job, shell: Shell, space: Workspace, values: dict[str, Value], named_files: NamedFiles
) -> None:
    """Run the command under way until it is done."""
    commands, label, idle = job.settings["command"], job.options["label"], 0

    def look() -> None:
        space.look()
        named_files.look()

    while True:
        if shell.must_stop():
            raise Paused
        space.checkpoints.mkdir(parents=True, exist_ok=True)
        command, progress = commands[space.command], space.progress
        told = {names.CHECKPOINTS: str(space.checkpoints), names.DEADLINE: str(shell.deadline)}
        env = {f"LONGHAUL_{name.upper()}": f"{{{name}}}" for name in told}
        env |= job.settings.get("env", {})
        text = script(command, values | told, env, label)
        with job.folder.log.open("a", encoding="utf-8", errors="replace") as stream:
            print("$", redacted_command(command), file=stream)
        code = shell.bash(text, space.folder, look)
        if code == 0:
            return space.finish_command()
        idle = 0 if space.progress > progress else idle + 1
        if code != AGAIN and (idle or code not in KILLED):
            raise _failure(job, space, code)
        if idle and math.isfinite(shell.clock.stop_at):
            # It has judged that the time left is too short for another step.
            shell.clock.cause = shell.clock.cause or TIME
        elif idle >= IDLE_LIMIT:
            raise LonghaulError(
                f"{label} has asked {idle} times in a row to be run again, with no change in "
                f"{{{names.CHECKPOINTS}}}. Have it save there before it exits with {AGAIN}."
            )
        log.info("The command %s, and will be run again.", ending(code))
        space.make_ready()


def _failure(job: Job, space: Workspace, code: int) -> LonghaulError:
    commands = job.settings["command"]
    which = f"command {space.command + 1} of {len(commands)}" if commands[1:] else "the command"
    words = re.findall(r"(?<![^\s=])[\w.][\w./-]*\.\w+(?!\S)", commands[space.command])
    astray = [word for word in words if os.path.isfile(word) and not (space.folder / word).exists()]
    cure = "Correct it, or run the same command to try again."
    if code in KILLED:
        cure = "If it ran out of memory, raise its resources.mem_mb."
    elif code == 128 + signal.SIGPIPE:
        cure = "If a reader such as `head` ends a pipe early, put `set +o pipefail;` before it."
    elif astray:
        cure = (
            f"It does not start in the project's folder: to use {astray[0]}, list that in `code` "
            f"and write {{{names.CODE}}}/{astray[0]}."
        )
    return LonghaulError(
        f"{job.options['label']}: {which} {ending(code)}. {cure} What it wrote is in "
        f"{job.folder.path / space.folder.name}."
    )
