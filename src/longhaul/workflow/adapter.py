"""Every use of Snakemake's private interface by the rules, in one place.

pyproject.toml pins Snakemake to the minor release that this was tested with, and
tests/workflow/test_adapter.py has a test for each use. Run those before raising the pin.

Snakemake assumes that it owns a job's outputs. It decides by their times and metadata whether the
job runs, locks them, and deletes them before the job and after a failure. For longhaul's jobs the
store decides, leases lock, and a file in results/ may be a model's only copy. So those steps are
switched off for jobs whose first output has gone through `managed`. Users' rules are unaffected.
"""

import inspect
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from snakemake.dag import DAG
from snakemake.io import Mtime, ancient, flag, get_flag_value, local
from snakemake.jobs import Job
from snakemake.persistence import PersistenceBase
from snakemake.resources import Resources
from snakemake.settings.types import DeploymentMethod
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

# The name of the flag on outputs, and of the attribute that holds the owners on the workflow.
NAME = "longhaul"


class Owner(Protocol):
    """One loading of longhaul's rules. A workflow may have several, as modules."""

    # Set when jobs that Snakemake has already seen have been planned again.
    has_replanned: bool

    def decide(self, outputs: list[str], is_forced: bool) -> bool:
        """Return whether the job with these outputs has to run."""

    def as_declared(self, path: str) -> str:
        """The output that stands for a path in results/. Any other path is returned as it is."""

    def before_deleting(self, jobs: list[list[str]], is_dry_run: bool) -> None:
        """--delete-all-output is about to delete these jobs' outputs."""

    def on_start(self) -> None: ...
    def on_success(self) -> None: ...
    def on_error(self) -> None: ...


class Snakemake:
    """The running workflow. Create it while the Snakefile is read."""

    def __init__(self, workflow: Any, namespace: str) -> None:
        self._workflow, modifier = workflow, workflow.modifier
        # The rules' name in someone else's Snakefile, if they are a module there.
        self.module = "" if modifier.is_main_snakefile() else namespace
        self.has_module_config: bool = modifier.skip_configfile
        self.prefixed: Callable[[str], str] = modifier.path_modifier.replace_prefix
        # workflow.basedir is the folder of whichever Snakefile loaded the rules.
        self.rules_folder = Path(workflow.current_basedir.get_path_or_uri(secret_free=True))
        self.main_snakefile: str = workflow.main_snakefile
        # False in the Snakemake that an executor starts to run a single job.
        self.is_main_process: bool = workflow.is_main_process
        self.is_dry_run: bool = workflow.output_settings.dryrun
        self.prints_commands: bool = workflow.output_settings.printshellcmds
        self.deploys_software = bool(workflow.deployment_settings.deployment_method)
        self.uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
        self.cores: int | None = workflow.resource_settings.cores
        self.config_files: list[Path] = workflow.config_settings.configfiles
        self.config_overrides: dict[str, Any] = workflow.config_settings.config or {}
        self.all_config_files: list[Path] = workflow.configfiles  # with `configfile:` directives
        self.owners: dict[str, Any] = vars(workflow).setdefault(NAME, {})  # by module

    @property
    def only_inspects(self) -> bool:
        """True for --dag, --summary, --report and the like, which have no executor."""
        return not self._workflow.executor_plugin

    @property
    def omits_jobs(self) -> bool:
        """True for --omit-from."""
        return bool(self._workflow.dag_settings.omit_from)

    @property
    def runs_jobs(self) -> bool:
        return not (self.only_inspects or self._workflow.dryrun or self._workflow.touch)

    def managed(self, path: str) -> Any:
        """Mark an output as that of a longhaul job."""
        return flag(unprefixed(path), NAME, [self.module])

    def forced_outputs(self) -> Callable[[str], bool] | None:
        """A test for the outputs that --forcerun or --forceall names, or None if there are none."""
        dag = self._workflow.dag
        rules, files = [r for r in dag.forcerules if _module_of(r) is not None], {*dag.forcefiles}
        if not (rules or files):
            return None
        return lambda path: path in files or any(rule.is_producer(path) for rule in rules)

    def is_declared(self, path: Path) -> bool:
        """Whether one of longhaul's rules has the file among its outputs, beside a flag file."""
        return any(_module_of(r) is not None and len(r.output) > 1 for r in self._rules_for(path))

    def users_rule_makes(self, path: Path | str) -> bool:
        return any(_module_of(rule) is None for rule in self._rules_for(path))

    def _rules_for(self, path: Path | str) -> Any:
        return self._workflow.dag.output_index.match_producers(str(path))

    def assume(self, path: str, *, exists: bool) -> None:
        """Have Snakemake take a file as missing or as just written, while it builds the DAG."""
        cache = self._workflow.iocache
        cache.exists_local[path], cache.mtime[path] = exists, Mtime(local=time.time())

    def resource(self, name: str, stated: Callable[[Any], dict[str, Any]], fallback: Any) -> Any:
        """A resource's function: its `stated` value, the profile's default, or else `fallback`."""
        defaults = self._workflow.resource_settings.default_resources or {}
        default = Resources.from_mapping(defaults).get(name)

        def value(
            wildcards: Any, input: Any, attempt: int, threads: int, rulename: str, async_run: Any
        ) -> Any:
            given = stated(wildcards)
            # Snakemake's own guess at memory has no `raw` text either, and is too low.
            if name in given or default.raw is None:
                return given.get(name, fallback)
            context = {"input": input, "attempt": attempt, "threads": threads}
            return default.evaluate(
                wildcards, **context, rulename=rulename, async_run=async_run
            ).value

        return with_signature(value)

    def lift_default_rate_limit(self) -> None:
        """Remove the limit of 100 jobs a second, which no option does.

        Under any limit, each job that ends adds a thread that sorts all waiting jobs every second.
        """
        settings = self._workflow.scheduling_settings
        limit = settings.max_jobs_per_timespan
        if limit and (limit.max_jobs, limit.timespan) == (100, 1):
            settings.max_jobs_per_timespan = None

    def add_handlers(self, owner: Owner) -> None:
        """Run the owner's handlers before the user's. Call this after all Snakefiles are read.

        Snakemake keeps only the main Snakefile's last `onstart`, `onsuccess` and `onerror`.
        """
        workflow = self._workflow
        start, success, error = workflow._onstart, workflow._onsuccess, workflow._onerror
        workflow._onstart = lambda log: (owner.on_start(), start(log))  # type: ignore[func-returns-value]
        workflow._onsuccess = lambda log: (owner.on_success(), success(log))  # type: ignore[func-returns-value]
        workflow._onerror = lambda log: (owner.on_error(), error(log))  # type: ignore[func-returns-value]

    def local_jobs(self) -> Iterator[tuple[str, int]]:
        """The first output and the threads of each of these rules' jobs that is to run here."""
        for job in self._workflow.dag.needrun_jobs():
            if _module_of(job.rule) == self.module and job.is_local:
                yield str(job.output[0]), job.threads

    @property
    def runs_jobs_here(self) -> bool:
        return self.runs_jobs and self._workflow.local_exec and not self.deploys_software

    def shell_options(self, variables: dict[str, str]) -> dict[str, Any]:
        """The arguments that `Popen` will get for a job, with `variables` for its threads."""
        module: Any = sys.modules["snakemake.shell"]
        scratch = dict.fromkeys(("TMPDIR", "TMP", "TEMPDIR", "TEMP"), tempfile.gettempdir())
        options = {"shell": True, "executable": module.shell.get_executable()}
        return options | {"stdout": module.STDOUT, "env": os.environ | variables | scratch}

    def start_commands_with(self, start: Callable[[str, dict[str, Any]], Any]) -> None:
        """Offer each shell command to `start`, which returns a process, or None to decline."""
        shell: Any = sys.modules["snakemake.shell"]
        otherwise = shell.sp.Popen

        def popen(command: str, **options: Any) -> Any:
            return start(command, options) or otherwise(command, **options)

        shell.sp = SimpleNamespace(**vars(subprocess) | {"Popen": popen})

    def replace_slurm_executor(self, script: Path) -> None:
        """Put the script's `Executor` in place of the plugin's, for any `executor: slurm`."""
        registry = ExecutorPluginRegistry()
        if "slurm" in registry.get_registered_plugins():
            registry.get_plugin("slurm").executor = runpy.run_path(str(script))["Executor"]


def unprefixed(path: str) -> Any:
    """Keep a module's prefix and the default storage provider off a path."""
    return local(path)


def as_inputs(paths: Iterable[str], *, job_runs: bool) -> list[Any]:
    """A job's inputs. Their times must not count, so they are `ancient` unless it runs anyway.

    Snakemake does not look whether a job is forced if an ancient input is about to be made.
    """
    return [unprefixed(path) if job_runs else ancient(unprefixed(path)) for path in paths]


def with_signature(function: Any) -> Any:
    """Snakemake works out a function's signature several times for each job, which is slow."""
    function.__signature__ = inspect.signature(function)
    return function


def _module_of(rule: Any) -> str | None:
    """None unless the rule is one of longhaul's."""
    flagged = get_flag_value(rule.output[0], NAME) if rule.output else None
    return str(flagged[0]) if flagged else None


def _is_ours(job: Any) -> bool:
    return not job.is_group() and _module_of(job.rule) is not None


def _our_jobs(dag: Any) -> Iterator[tuple[Owner, Any]]:
    owners = vars(dag.workflow).get(NAME, {}) if dag.workflow.is_main_process else {}
    return ((owners[m], job) for job in dag.jobs if (m := _module_of(job.rule)) in owners)


def _patch(cls: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a method. `replacement` is given the original first."""
    original = getattr(cls, name)
    setattr(cls, name, wraps(original)(lambda *a, **k: replacement(original, *a, **k)))


def _override(cls: Any, name: str, result: Callable[[], Any]) -> None:
    """Have a method of a job, or one that takes a job, return `result()` for longhaul's jobs."""

    def replacement(original: Any, *arguments: Any, **named: Any) -> Any:
        is_ours = _is_ours(arguments[0 if cls is Job else 1])
        return result() if is_ours else original(*arguments, **named)

    _patch(cls, name, replacement)


async def _nothing() -> list[Any]:
    return []


async def _no_files() -> AsyncIterator[Any]:
    for file in await _nothing():
        yield file


async def _update_needrun(original: Any, dag: Any, *arguments: Any, **named: Any) -> None:
    """Let the plan decide which of its jobs run.

    They are forced, since Snakemake makes no missing input for a user's rule whose output exists.
    """
    owners = vars(dag.workflow).get(NAME, {}).values()
    while True:
        while any(owner.has_replanned for owner in owners):
            for owner in owners:
                owner.has_replanned = False
            for job in [job for job in dag.jobs if not (dag.finished(job) or dag.is_running(job))]:
                await dag.replace_job(job, await job.updated(), recursive=False)
        for owner, job in _our_jobs(dag):
            is_forced = job.rule in dag.forcerules or not dag.forcefiles.isdisjoint(job.output)
            if not dag.finished(job) and owner.decide(list(map(str, job.output)), is_forced):
                dag.forcefiles.add(job.output[0])
        if not any(owner.has_replanned for owner in owners):
            break
    await original(dag, *arguments, **named)


async def _file2jobs(original: Any, dag: Any, path: str, **named: Any) -> Any:
    """Find the job of a folder of results, or of a path that is absolute, has ./ or is a link.

    Snakemake compares paths as text. It would find no rule, and read whatever is there.
    """
    for owner in vars(dag.workflow).get(NAME, {}).values() if dag.workflow.is_main_process else ():
        path = owner.as_declared(path)
    return await original(dag, path, **named)


async def _clean(original: Any, dag: Any, only_temp: bool = False, dryrun: bool = False) -> None:
    """Before --delete-all-output, let longhaul save any result that the store has lost."""
    dag.workflow.iocache.deactivate()
    jobs: dict[Owner, list[list[str]]] = {}
    for owner, job in () if only_temp else _our_jobs(dag):
        jobs.setdefault(owner, []).append(list(map(str, job.output)))
    for owner, outputs in jobs.items():
        owner.before_deleting(outputs, dryrun)
    await original(dag, only_temp=only_temp, dryrun=dryrun)


def _files_to_lock(original: Any, persistence: Any) -> Iterator[Any]:
    ours = {file for _, job in _our_jobs(persistence.dag) for file in job.output}
    return (file for file in original(persistence) if file not in ours)


_patch(DAG, "update_needrun", _update_needrun)
_patch(DAG, "file2jobs", _file2jobs)
_patch(DAG, "clean", _clean)
# Outputs are replaced by rename, so the old ones stay until the new ones are whole.
for _name in ("remove_existing_output", "cleanup", "check_protected_output"):
    _override(Job, _name, _nothing)
# Or it warns of outputs that another job or command has written since the DAG was built.
_override(Job, "existing_output", _no_files)
# A killed command leaves no lock to clear, and no incomplete output or dead job to wait for.
_patch(PersistenceBase, "all_outputfiles", _files_to_lock)
_override(PersistenceBase, "incomplete", _nothing)
_override(PersistenceBase, "external_jobids", list)
# Snakemake's record of an earlier job triggers no rerun, and is not missed when there is none.
for _name in ("params_changed", "input_changed", "code_changed", "software_stack_changed"):
    _override(PersistenceBase, _name, tuple)
_override(PersistenceBase, "has_metadata", lambda: True)
