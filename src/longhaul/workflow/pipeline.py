"""The plan as the rules see it: their inputs, which jobs run, and what happens before and after."""

import atexit
import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os.path import exists
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.maintenance.gc_roots import ConfigSource, RootRecorder
from longhaul.maintenance.project import STATE
from longhaul.plan.invocation import Invocation, new_id
from longhaul.plan.jobs import has_gpu_driver
from longhaul.plan.result_files import is_published, knows, needed_for, settled_by
from longhaul.plan.selection import Target, task_target
from longhaul.plan.targets import Plan
from longhaul.report.manifest import PAGE, TIMINGS
from longhaul.stages.publish import clear_names, published_by, unpublish
from longhaul.store.description import PUBLISH, write_output
from longhaul.store.digests import before_long_read
from longhaul.workflow.adapter import Snakemake, as_inputs, unprefixed, with_signature
from longhaul.workflow.config import read_config
from longhaul.workflow.files import Files
from longhaul.workflow.fork_servers import THREAD_VARIABLES, ForkServers, LocalJob
from longhaul.workflow.job_options import JobOptions

# Tells a remote job's Snakemake which command has planned the job.
COMMAND_VARIABLE = "LONGHAUL_COMMAND"

InputFunction = Callable[[Any], Any]


@contextmanager
def one_message() -> Iterator[None]:
    """Print an error and exit. Snakemake would wrap the exception in a traceback."""
    try:
        yield
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def load_pipeline(workflow: Any, config: dict[str, Any], namespace: str) -> "Pipeline":
    """Snakemake reads a module again for each `use rule` that names it, but it is planned once."""
    snakemake = Snakemake(workflow, namespace)
    if not snakemake.module:
        # A plan and its jobs are many small objects, and next to none is garbage.
        gc.set_threshold(0 if snakemake.is_dry_run else 100_000)
        atexit.register(gc.freeze)
    if not snakemake.owners and (snakemake.is_main_process or COMMAND_VARIABLE not in os.environ):
        os.environ[COMMAND_VARIABLE] = new_id()
    if snakemake.module not in snakemake.owners:
        with one_message():
            snakemake.owners[snakemake.module] = Pipeline(snakemake, config)
    pipeline: Pipeline = snakemake.owners[snakemake.module]
    return pipeline


class Pipeline:
    def __init__(self, snakemake: Snakemake, config: dict[str, Any]) -> None:
        self._snakemake, settings = snakemake, read_config(snakemake, config)
        self.module = snakemake.module
        self._invocation = Invocation(
            STATE, os.environ[COMMAND_VARIABLE], snakemake.module, dry_run=True
        )
        self.plan = Plan(settings, self._invocation)
        self.files = Files(snakemake, self.plan, self._invocation)
        self.job = JobOptions(snakemake, self._invocation)
        config_source = ConfigSource(
            snakemake.config_files,
            snakemake.config_overrides,
            snakemake.module or None,
            snakemake.main_snakefile,
        )
        self._roots = RootRecorder(self.plan, settings.store, config_source)
        self._has_started = False
        # The outputs of `result_file` and `result_path`, and whether each one's job has to run.
        self._result_files: dict[str, bool] = {}
        self._real_results = os.path.realpath(self.plan.results_folder)
        self.has_replanned = False
        self._fork_servers = ForkServers(self.job.words(sys.executable))
        atexit.register(self._fork_servers.stop)

    # The rules' input functions.

    def target(self, target: Target) -> InputFunction:
        """A target is planned only if it is asked for."""
        # Snakemake always runs a rule that has no input.
        return lambda _: [unprefixed(file) for file in self._plan(target) or [os.devnull]]

    def reads(self, *roles: str) -> InputFunction:
        """A task's inputs under those roles, and under `others` all else that it waits for."""

        def inputs(wildcards: Any) -> dict[str, list[Any]]:
            found: dict[str, list[str]] = {role: [] for role in (*roles, "others")}
            output = self._task_output(wildcards.task)
            for role, file in self._needs(output).items():
                found[next(filter(role.startswith, roles), "others")].append(file)
            job_runs = output in self._invocation.pending
            return {role: as_inputs(files, job_runs=job_runs) for role, files in found.items()}

        return with_signature(inputs)  # type: ignore[no-any-return]

    def waits_for(
        self, flag: str, target: Callable[[Plan, Any], list[str]] | None = None
    ) -> InputFunction:
        """The inputs of a job that publishes. `target` plans it, if nothing else has."""

        def inputs(wildcards: Any) -> list[Any]:
            output = self.files.flag_path(flag.format(**wildcards))
            if target and output not in self._invocation.jobs:
                self._plan(lambda plan: target(plan, wildcards))
            return self._inputs_of(output)

        return with_signature(inputs)  # type: ignore[no-any-return]

    def report_inputs(self, _: Any) -> list[Any]:
        """A workflow that has longhaul as a module may write a report.html of its own."""
        output, folder = self.files.flag_path("report/page"), self.plan.results_folder
        is_users = any(self._snakemake.users_rule_makes(folder / name) for name in (PAGE, TIMINGS))
        if output not in self._invocation.jobs and not is_users:
            self._plan(Plan.report)
        return self._inputs_of(output)

    def result_file(self, wildcards: Any) -> list[Any]:
        """The inputs of a file in results/ that no other rule lists among its outputs."""
        return self._find(wildcards.file, str(self.plan.results_folder / wildcards.file))

    def result_path(self, wildcards: Any) -> list[Any]:
        """The inputs of a folder in results/, or of a missing path, which may prove to be one."""
        return self._find(wildcards.file, self.files.flag_path(f"result_path/{wildcards.file}"))

    # What the adapter calls.

    def as_declared(self, path: str) -> str:
        if path.startswith(str(STATE)):  # Most are receipts, and this is quicker.
            return path
        real = Path(os.path.realpath(path))
        if self._real_results not in map(str, real.parents):
            return path
        if self._snakemake.users_rule_makes(path):
            return path
        file = str(real.relative_to(self._real_results))
        is_ours = file.partition("/")[0] in self.files.folders
        if is_ours and not real.is_file() and self._should_make(file):
            return self.files.flag_path(f"result_path/{file}")
        declared = str(self.plan.results_folder / file)
        return path if path == declared else declared  # `path` may have flags.

    def decide(self, outputs: list[str], is_forced: bool) -> bool:
        output, invocation = outputs[0], self._invocation
        if output in self._result_files:
            return self._result_files[output]
        with one_message():
            if is_forced and output in invocation.jobs and output not in invocation.pending:
                invocation.schedule(output)
                self.has_replanned = True  # `result_file` may have taken its files for current.
            if self._snakemake.only_inspects or output not in invocation.pending:
                self._synchronise(outputs)
        return output in invocation.pending

    def _synchronise(self, outputs: list[str]) -> None:
        """Have a job's outputs exist if and only if its work is done.

        Another project or an earlier release may have done it, or a purge undone it. A command
        that runs no jobs writes nothing, and only tells Snakemake so.
        """
        snakemake, output = self._snakemake, outputs[0]
        task = self.plan.jobs.tasks.get(output)
        folder = self.plan.jobs.folder(task) if task else None
        if snakemake.only_inspects and (
            not folder.finished() if folder else output in self._invocation.pending
        ):
            # Or --summary and --report would pass off another config's files as this one's.
            for each in outputs:
                snakemake.assume(each, exists=False)
        elif write_output(Path(output), folder) if snakemake.runs_jobs else not exists(output):
            snakemake.assume(output, exists=True)

    def before_deleting(self, jobs: list[list[str]], is_dry_run: bool) -> None:
        found = (self._invocation.jobs.get(outputs[0]) for outputs in jobs)
        planned = [job for job in found if job and not job.key]
        declared = [Path(path) for outputs in jobs for path in outputs]
        if is_dry_run:
            with one_message():
                copies = {f for job in planned if job.stage == PUBLISH for f in published_by(job)}
            # Snakemake lists the declared ones.
            for path in sorted(copies.difference(declared)):
                print(f"Would delete {path}", file=sys.stderr)
            return
        in_results = (path for path in declared if not path.is_relative_to(STATE))
        root, store = self.plan.results_folder, self.plan.jobs.store.root
        with one_message():
            deleted = [path for job in planned for path in unpublish(job)]
            for path in deleted + clear_names(in_results, root, store, STATE):
                print(f"Deleting {path}", file=sys.stderr)

    def on_start(self) -> None:
        before_long_read.clear()
        if self._snakemake.runs_jobs:
            with one_message():
                self.plan.withdraw()
        if self._snakemake.runs_jobs and sys.platform == "linux":
            invocation = self._invocation
            jobs = (
                LocalJob(invocation.description_path(output), invocation.jobs[output], threads)
                for output, threads in self._snakemake.local_jobs()
                if output in invocation.jobs
            )
            self._fork_servers.expect(jobs)
            self._snakemake.start_commands_with(self._fork_servers.start)

    def on_success(self) -> None:
        self._fork_servers.stop()
        with one_message():
            self.plan.finish()

    def on_error(self) -> None:
        self._fork_servers.stop()
        # Snakemake starts no job that waits for a failed one, as the report's does.
        with suppress(LonghaulError, OSError):
            self.plan.withdraw()
            if output := self.plan.partial_report():
                print("Writing the report for the experiments that are finished.", file=sys.stderr)
                path = self._invocation.description_path(output)
                words = self.job.words(sys.executable)
                subprocess.run([*words, path, "--log", path.with_suffix(".log")])
        for error in self._invocation.errors():
            print(f"\nError: {error}\n", file=sys.stderr)

    def _plan(self, target: Target) -> list[str]:
        """Plan a target. A command that runs jobs also records it in the store, against gc."""
        snakemake = self._snakemake
        if not snakemake.is_main_process:
            return []
        if not self._has_started:
            self._has_started = True
            self._invocation.is_dry_run = not snakemake.runs_jobs
            self.plan.jobs.is_forced = snakemake.forced_outputs()
            snakemake.add_handlers(self)
            if snakemake.runs_jobs and not snakemake.module:
                snakemake.lift_default_rate_limit()
            if snakemake.runs_jobs_here and sys.platform == "linux" and not has_gpu_driver():
                before_long_read.append(self._import_meanwhile)
        with one_message():
            replans = self.plan.replans
            files = (self._roots if snakemake.runs_jobs else self.plan).files_for(target)
            self.has_replanned |= self.plan.replans > replans
            return files

    def _import_meanwhile(self) -> None:
        """A large file is new, so a model will probably read it. Its checksum takes one core."""
        models = {tasks.settings.model.name for tasks in self.plan.experiments.values()}
        threads = dict.fromkeys(THREAD_VARIABLES, str(self._snakemake.cores))
        self._fork_servers.start_early(sorted(models), self._snakemake.shell_options(threads))

    def _task_output(self, label: str) -> str:
        """The output of the task with this wildcard. The user may have named it as a target."""
        if not self._snakemake.is_main_process:
            return ""
        if label not in self.plan.jobs.labels:
            self._plan(task_target(label))
        return self.plan.jobs.labels[label]

    def _find(self, file: str, output: str) -> list[Any]:
        """Plan a path within results/, and decide whether the job with that output has to run."""
        if not self._should_make(file):
            return self._does_not_apply()
        files = self._plan(lambda plan: needed_for(plan, file))
        with one_message():
            settled = settled_by(self.plan, file, files)
        self._result_files[output] = settled is None
        return as_inputs(files if settled is None else settled, job_runs=settled is None)

    def _should_make(self, file: str) -> bool:
        """False if the file is the user's, another rule's, or another module's."""
        snakemake, root = self._snakemake, self.plan.results_folder
        if not snakemake.is_main_process or snakemake.is_declared(root / file):
            return False
        plans = (each.plan for each in snakemake.owners.values())
        knowing = [plan for plan in plans if plan.results_folder == root and knows(plan, file)]
        if knowing and self.plan not in knowing:
            return False
        is_users = os.path.lexists(root / file) or snakemake.users_rule_makes(root / file)
        with one_message():
            return not is_users or is_published(self.plan, file)

    def _inputs_of(self, output: str) -> list[Any]:
        if output not in self._invocation.jobs:
            return self._does_not_apply()
        return as_inputs(self._needs(output).values(), job_runs=output in self._invocation.pending)

    def _needs(self, output: str) -> dict[str, str]:
        """A job that will not run needs nothing, unless an option goes by the whole graph."""
        invocation, snakemake, jobs = self._invocation, self._snakemake, self.plan.jobs
        if output in invocation.pending:
            return invocation.jobs[output].needs
        if not (snakemake.only_inspects or snakemake.omits_jobs):
            return {}
        job = invocation.jobs.get(output)
        needs = job.needs if job else jobs.upstream(output)
        if snakemake.only_inspects:
            return needs
        # Snakemake would make a purged input again, although nothing reads it.
        return {
            role: each
            for role, each in needs.items()
            if each not in invocation.pending
            and (each not in jobs.tasks or jobs.folder(jobs.tasks[each]).finished())
        }

    def _does_not_apply(self) -> list[Any]:
        """An input that nothing makes. Snakemake then tries another rule, or the file as it is."""
        return [unprefixed(f"{self._invocation.receipts}/not in this config")]
