# Reads the config into a plan, and gives the rules their view of it.
#
# The rules rest on these undocumented parts of `workflow`. Check them before allowing a newer
# Snakemake: modifier, dag.forcefiles, executor_plugin, dryrun, touch, scheduling_settings,
# configfiles, main_snakefile, _onstart, _onsuccess and _onerror.

import atexit
import gc
import os
import shlex
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from snakemake.settings.types import DeploymentMethod

import longhaul
from longhaul.cluster.submitted import as_submitted
from longhaul.config.layers import layer_of
from longhaul.config.load import config_of, load_config, refuse_unread
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError
from longhaul.plan.jobs import is_ticket
from longhaul.plan.targets import Plan
from longhaul.upkeep.naming import Naming, Variant
from longhaul.upkeep.project import CONFIG, STATE

# Where these rules lie. workflow.basedir is the folder of whichever Snakefile loaded them.
WORKFLOW = Path(workflow.current_basedir.get_path_or_uri(secret_free=True)).parent
# Their name in someone else's Snakefile, if they are a module there.
MODULE = None if workflow.modifier.is_main_snakefile() else __name__

if not MODULE:
    # A plan and its jobs are many small objects, and next to none is garbage.
    gc.set_threshold(0 if workflow.output_settings.dryrun else 100_000)
    atexit.register(gc.freeze)


@contextmanager
def one_message():
    """Snakemake would wrap an exception in a traceback."""
    try:
        yield
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def read_config():
    try:
        if workflow.modifier.skip_configfile:
            read = config_of([layer_of(f"The config of module {MODULE}", config)])
        else:
            given = workflow.config_settings
            files = [CONFIG, *given.configfiles]
            refuse_unread(() if MODULE else workflow.configfiles, files)
            read = load_config(as_submitted(files), given.config)
    except LonghaulError:
        if workflow.is_main_process:
            raise
        # A job that Snakemake starts elsewhere reads this file again. A later edit to the config
        # must not break it, and it needs none: its description was frozen when it was planned.
        return Config()
    prefixed = workflow.modifier.path_modifier.replace_prefix
    folders = {key: str(Path(getattr(read, key)).expanduser()) for key in ("store", "results")}
    return read.model_copy(update={key: prefixed(path) for key, path in folders.items()})


def make_plan():
    """Once for a module, although Snakemake reads it again for each `use rule` that names it."""
    plans = vars(workflow).setdefault("longhaul_plans", {})
    if MODULE not in plans:
        with one_message():
            read = read_config()
            plan = Plan(read, STATE, dry_run=True)
        given = workflow.config_settings
        variant = Variant(given.configfiles, given.config or {}, MODULE, workflow.main_snakefile)
        plans[MODULE] = read, plan, Naming(plan, read.store, variant)
    return plans[MODULE]


settings, plan, naming = make_plan()


def asked_for(files):
    """`local` keeps a module's prefix off them, since the plan has put it where it belongs."""
    # Snakemake makes no missing file for a user's rule whose output is there, unless it is forced.
    workflow.dag.forcefiles.update(filter(is_ticket, files))
    # It would take these for a wildcard or a path variable. Any file that is there serves as well.
    return [local(os.devnull if "{" in file or "<" in file else file) for file in files]


def lift_the_default_rate_limit():
    """Under any limit, each job that ends adds a thread that has all waiting jobs sorted again
    every second. No option lifts it, and 100 jobs a second is far more than we start."""
    limit = workflow.scheduling_settings.max_jobs_per_timespan
    if limit and (limit.max_jobs, limit.timespan) == (100, 1):
        workflow.scheduling_settings.max_jobs_per_timespan = None


def files_for(needs):
    """Plan what `needs` asks for. A real command also records it in the store, against gc."""
    if not workflow.is_main_process:
        return []
    # --dag, --summary and their like have no executor.
    starts_jobs = workflow.executor_plugin and not (workflow.dryrun or workflow.touch)
    plan.jobs.is_dry_run = not starts_jobs
    add_handlers()
    if starts_jobs and not MODULE:
        lift_the_default_rate_limit()
    with one_message():
        return naming.files_for(needs) if starts_jobs else plan.files_for(needs)


def target(needs):
    """The input of a target. It is planned only if that target is asked for."""
    return lambda wildcards: asked_for(files_for(needs))


def job_file(stage, ending):
    """See longhaul/plan/jobs.py for why a job's output is a ticket and not its receipt."""
    # Each of two modules has to know its own tickets.
    run = f"{{run,{plan.jobs.run}}}" if MODULE and workflow.is_main_process else "{run}"
    return local(str(STATE / "runs" / run / stage / f"{{job}}.{ending}"))


def planned(wildcards):
    return planned_job(wildcards.run, wildcards.job)


@cache
def planned_job(run, name):
    with one_message():
        job = plan.jobs.planned(run, name)
    return job.model_copy(update={"needs": [local(file) for file in job.needs]})


def environment_file(name):
    """Snakemake fills wildcards into the path."""
    return str(WORKFLOW / "envs" / f"{name}.yaml").replace("{", "{{").replace("}", "}}")


def environment(wildcards):
    return environment_file(planned(wildcards).environment)


def job_words(python):
    return [python, str(WORKFLOW / "scripts" / "job.py"), str(Path(longhaul.__file__).parent)]


def job_command():
    """Under --sdm conda the libraries are the environment's; longhaul itself is always this one."""
    in_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
    return shlex.join(job_words("python" if in_conda else sys.executable))
