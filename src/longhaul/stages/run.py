"""The `run` stage: runs a user-defined stage's commands in order, restarting them on request."""

import logging
import math
import os
import re
import signal
from functools import partial

from longhaul.cluster.clock import TIME
from longhaul.cluster.request import REQUEUE_EXIT_CODE
from longhaul.config import placeholders as names
from longhaul.errors import LonghaulError
from longhaul.job import Job, Outcome
from longhaul.plan.runs import AFTER, GIT
from longhaul.preemption import Paused
from longhaul.schema import checksum
from longhaul.stages.commands.added_files import AddedFiles
from longhaul.stages.commands.inputs import InputGuard, copy_code, path_of
from longhaul.stages.commands.named_files import NamedFiles
from longhaul.stages.commands.quoting import Value, script
from longhaul.stages.commands.shell import Shell, describe_exit
from longhaul.stages.commands.workspace import Workspace
from longhaul.store.allocations import IDLE_LIMIT
from longhaul.store.redaction import redacted_command
from longhaul.store.variables import variable_digests

log = logging.getLogger(__name__)

KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def run(job: Job) -> Outcome:
    _require_variables_as_planned(job)
    commands, params = job.settings["command"], job.settings.get("params", {})
    shell, input_guard = Shell(job, job.options["save_s"], commands), InputGuard(job)
    added_files, named_files = AddedFiles(job), NamedFiles(job, commands)
    commit = job.task(GIT).receipt.facts["commit"] if GIT in job.inputs else None
    # Two checkouts of a commit differ in git's own files.
    read = {role: each.digest for role, each in job.inputs.items() if role not in (AFTER, GIT)}
    fill = partial(copy_code, job, job.settings.get(names.CODE))
    workspace = Workspace(job, checksum([read, commit]), fill, starts_over=named_files.has_changed)
    named_files.poll()
    job.preemption.begin(workspace.progress, "checkpoints")
    values: dict[str, Value] = {
        names.FOLDER: str(workspace.folder),
        names.CODE: str(workspace.code),
        names.THREADS: str(job.threads),
    }
    values |= {f"{names.PARAMS}.{k}": value for k, value in params.items()}
    values |= {role: str(path_of(job, role, how)) for role, how in job.options["seen_as"].items()}
    log.info("Its output goes to %s.", job.folder.log)
    workspace.make_ready()
    shell.variables |= _reserve_gpus(job)
    try:
        while workspace.command < len(commands):
            _run_command(job, shell, workspace, values, named_files)
    except (Paused, LonghaulError) as stop:
        # A paused command may need the added files when it resumes.
        if not isinstance(stop, Paused):
            added_files.move_out()
        input_guard.check(job.options["label"], workspace.abandon)
        raise
    added_files.move_out()
    input_guard.check(job.options["label"], workspace.abandon)
    facts = {"commit": commit} if commit else {}
    return Outcome(dict.fromkeys(workspace.outputs()), facts, named_files.receipt_entries)


def _reserve_gpus(job: Job) -> dict[str, str]:
    """A SLURM job of its own has its GPUs already, and its `setup` may not suit our torch."""
    if not job.options.get("gpus") or job.options.get("is_batch"):
        return {}
    from longhaul.training.gpus import reserve_for_command  # It imports torch.

    return reserve_for_command(job.options["gpus"], job.preemption.should_stop)


def _require_variables_as_planned(job: Job) -> None:
    """Raises if a keyed variable differs from its planned value.

    Skipped with `setup`, which may change variables, as `module load` does.
    """
    planned = job.settings.get("environment", {})
    if not job.description.schedule.get("resources", {}).get("setup"):
        now = variable_digests(planned)
        if changed := [name for name in planned if planned[name] != now.get(name)]:
            raise LonghaulError(
                f"{job.options['label']} reads ${changed[0]}, which has a different value in the "
                "job than where the command was typed. Set it under `env` or, to leave it out of "
                "the key, list it in `untracked`."
            )


def _run_command(
    job: Job, shell: Shell, workspace: Workspace, values: dict[str, Value], named_files: NamedFiles
) -> None:
    """Runs the current command, restarting it until it succeeds or fails for good."""
    commands, label, idle = job.settings["command"], job.options["label"], 0

    def poll() -> None:
        workspace.poll()
        named_files.poll()

    while True:
        if shell.should_stop():
            raise Paused
        workspace.checkpoints.mkdir(parents=True, exist_ok=True)
        command, progress = commands[workspace.command], workspace.progress
        builtins = {
            names.CHECKPOINTS: str(workspace.checkpoints),
            names.DEADLINE: str(shell.deadline),
        }
        env = {f"LONGHAUL_{name.upper()}": f"{{{name}}}" for name in builtins}
        env |= job.settings.get("env", {})
        text = script(command, values | builtins, env, label)
        with job.folder.log.open("a", encoding="utf-8", errors="replace") as stream:
            print("$", redacted_command(command), file=stream)
        code = shell.bash(text, workspace.folder, poll)
        if code == 0:
            return workspace.finish_command()
        idle = 0 if workspace.progress > progress else idle + 1
        if code != REQUEUE_EXIT_CODE and (idle or code not in KILLED):
            raise _command_error(job, workspace, code)
        if idle and math.isfinite(shell.clock.stop_at):
            # The command decided that too little time is left for another step.
            shell.clock.cause = shell.clock.cause or TIME
        elif idle >= IDLE_LIMIT:
            raise LonghaulError(
                f"{label} has asked {idle} times in a row to be run again, with no change in "
                f"{{{names.CHECKPOINTS}}}. Have it save there before it exits with "
                f"{REQUEUE_EXIT_CODE}."
            )
        log.info("The command %s, and will be run again.", describe_exit(code))
        workspace.make_ready()


def _command_error(job: Job, workspace: Workspace, code: int) -> LonghaulError:
    commands = job.settings["command"]
    which = f"command {workspace.command + 1} of {len(commands)}" if commands[1:] else "the command"
    words = re.findall(r"(?<![^\s=])[\w.][\w./-]*\.\w+(?!\S)", commands[workspace.command])
    relative = [
        word for word in words if os.path.isfile(word) and not (workspace.folder / word).exists()
    ]
    hint = "Correct it, or run the same command to try again."
    if code in KILLED:
        hint = "If it ran out of memory, raise its resources.mem_mb."
    elif code == 128 + signal.SIGPIPE:
        hint = "If a reader such as `head` ends a pipe early, put `set +o pipefail;` before it."
    elif relative:
        hint = (
            f"It does not start in the project's folder: to use {relative[0]}, list that in `code` "
            f"and write {{{names.CODE}}}/{relative[0]}."
        )
    return LonghaulError(
        f"{job.options['label']}: {which} {describe_exit(code)}. {hint} What it wrote is in "
        f"{job.folder.path / workspace.folder.name}."
    )
