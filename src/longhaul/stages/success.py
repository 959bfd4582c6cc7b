"""The `success` stage: checks a finished task's success conditions. Only a pass gets a receipt."""

import glob
import json
import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.config import placeholders as names
from longhaul.config.success import Condition
from longhaul.errors import LonghaulError
from longhaul.formats.arrays import listing
from longhaul.job import Job, Outcome, TaskInput
from longhaul.plan.success import SUBJECT
from longhaul.schema import checksum, flattened
from longhaul.stages.commands import expression
from longhaul.stages.commands.added_files import AddedFiles
from longhaul.stages.commands.inputs import InputGuard, copy_code, path_of
from longhaul.stages.commands.metrics import (
    HISTORY,
    Unreadable,
    metrics_in,
    read_columns,
    read_metrics,
)
from longhaul.stages.commands.named_files import NamedFiles
from longhaul.stages.commands.quoting import Value, script
from longhaul.stages.commands.shell import Shell, describe_exit
from longhaul.stages.commands.workspace import CODE_FOLDER
from longhaul.store.code import frozen
from longhaul.store.folders import entries
from longhaul.store.redaction import redacted_command

# Whether a condition passed, and a description of what was observed.
CheckResult = tuple[bool, str]

QUOTED_CHARACTERS = 200


def run(job: Job) -> Outcome:
    commands = [each["sh"] for each in job.settings["conditions"] if "sh" in each]
    checker, input_guard, label = _Checker(job, commands), InputGuard(job), job.options["label"]
    added_files, named_files = AddedFiles(job), NamedFiles(job, commands)
    passed, failed = list[dict[str, str]](), list[dict[str, str]]()
    for stated in job.settings["conditions"]:
        condition = Condition.model_validate({k: v for k, v in stated.items() if k != names.CODE})
        try:
            is_met, seen = checker.check(condition, stated.get(names.CODE))
        except Unreadable as error:
            is_met, seen = False, str(error)
        seen = " ".join(seen.split())
        text = f"sh: {redacted_command(condition.sh)}" if condition.sh else str(condition)
        (passed if is_met else failed).append({"condition": text, "seen": seen})
    added_files.move_out()
    input_guard.check(label)
    if failed:
        failures = "; ".join(f"`{each['condition']}` fails: {each['seen']}" for each in failed)
        raise LonghaulError(
            f"{label}: {failures}. Nothing that depends on it will run. The work is kept in "
            f"{job.inputs[SUBJECT].path}: change the condition to check it again."
        )
    return Outcome({}, {"conditions": passed}, named_files.receipt_entries)


class _Checker:
    def __init__(self, job: Job, commands: list[str]) -> None:
        self._job, self._shell = job, Shell(job, commands=commands)
        self._folder = path_of(job, SUBJECT, {"name": job.options["file_name"]})
        subject = job.inputs[SUBJECT]
        self._facts = subject.receipt.facts if isinstance(subject, TaskInput) else {}
        # A built-in stage's folder also holds its receipt and log, which conditions must not see.
        self._bookkeeping: set[str] = set()
        if isinstance(subject, TaskInput) and self._folder == subject.path.absolute():
            results = {name.partition("/")[0] for name in subject.receipt.outputs}
            self._bookkeeping = set(entries(self._folder)) - results

    def check(self, condition: Condition, code: dict[str, str] | None) -> CheckResult:
        if condition.exists:
            return self._exists(condition.exists)
        if condition.sha256:
            return self._has_checksum(condition)
        if condition.metric:
            return self._is_within(condition)
        if condition.python:
            return self._python(condition.python)
        return self._sh(str(condition.sh), code)

    def _exists(self, pattern: str) -> CheckResult:
        found = glob.glob(pattern, root_dir=self._folder, recursive=True)
        found = [
            name for name in [*found, pattern] if self._bookkeeping.isdisjoint(Path(name).parts[:1])
        ]
        if found := [name for name in found if (self._folder / name).exists()]:
            return True, f"there is {min(found)}"
        return False, self._describe_contents()

    def _has_checksum(self, condition: Condition) -> CheckResult:
        files = [condition.file] if condition.file else self._contents()
        if len(files) != 1:
            return False, f"`file` must say which is meant, as {self._describe_contents()}"
        if not (self._folder / files[0]).is_file():
            return False, f"there is no file {files[0]}, and {self._describe_contents()}"
        found = durable.file_digest(self._folder / files[0])
        return found == condition.sha256, f"{files[0]} has the sha256 {found}"

    def _is_within(self, condition: Condition) -> CheckResult:
        name, file = str(condition.metric), condition.file
        metrics = flattened(
            read_metrics(self._folder / file) if file else metrics_in(self._folder, self._facts)
        )
        if name not in metrics:
            available = f"only {listing(list(metrics))}" if metrics else "and no metrics.json"
            return False, f"there is no {name}, {available}"
        value = metrics[name]
        if isinstance(value, bool) or not isinstance(value, int | float):
            return (
                False,
                f"{name} is {json.dumps(value)[:QUOTED_CHARACTERS]}, which is not a number",
            )
        # Written so that NaN fails.
        is_high_enough = condition.min is None or value >= condition.min
        is_low_enough = condition.max is None or value <= condition.max
        return is_high_enough and is_low_enough, f"{name} is {value}"

    def _python(self, text: str) -> CheckResult:
        metrics, history = metrics_in(self._folder, self._facts), self._folder / HISTORY
        known: dict[str, Any] = {k: v for k, v in metrics.items() if k.isidentifier()}
        known |= {"metrics": metrics, "history": read_columns(history) if history.is_file() else {}}
        request, answer = (self._job.folder.work.absolute() / n for n in ("request", "answer"))
        request.write_text(json.dumps({"expression": text, "names": known}), encoding="utf-8")
        answer.unlink(missing_ok=True)
        argv = [sys.executable, "-P", expression.__file__, str(request), str(answer)]
        code = self._shell.run(argv, self._folder)
        if code or not answer.exists():
            return False, f"Python {describe_exit(code)}"
        is_met, seen = json.loads(answer.read_bytes())
        return is_met, seen

    def _sh(self, command: str, code: dict[str, str] | None) -> CheckResult:
        job = self._job
        values: dict[str, Value] = {
            names.FOLDER: str(self._folder),
            names.CODE: str(frozen(job.store.root, checksum(code)) if code else self._stage_code),
        }
        values |= {f"{names.PARAMS}.{k}": v for k, v in job.settings.get("params", {}).items()}
        # A frozen copy is shared, and is not for caches.
        text = script(command, values, {"PYTHONDONTWRITEBYTECODE": "1"}, job.options["label"])
        before = job.folder.log.stat().st_size if job.folder.log.exists() else 0
        exit_code = self._shell.bash(text, self._folder)
        printed = _tail(job.folder.log, before)
        seen = f"it {describe_exit(exit_code)}" + (
            f" after printing `{printed}`" if printed else ""
        )
        return exit_code == 0, seen

    @cached_property
    def _stage_code(self) -> Path:
        """The stage's {code} folder as it left it, or a fresh copy if that has been purged."""
        job = self._job
        if entries(left := job.inputs[SUBJECT].path.absolute() / CODE_FOLDER):
            return left
        shutil.rmtree(fresh := job.folder.work.absolute() / CODE_FOLDER, ignore_errors=True)
        copy_code(job, job.options.get(names.CODE), fresh)
        return fresh

    def _contents(self) -> list[str]:
        return [name for name in entries(self._folder) if name not in self._bookkeeping]

    def _describe_contents(self) -> str:
        held = self._contents()
        return f"the folder holds {listing(held)}" if held else "the folder is empty"


def _tail(log: Path, start: int) -> str:
    with log.open("rb") as stream:
        stream.seek(max(start, log.stat().st_size - QUOTED_CHARACTERS))
        return stream.read().decode(errors="replace").strip()
