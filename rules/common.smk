# Reads the config into a plan, and gives the rules their view of it.

import gc
import shlex
import sys
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import longhaul
from longhaul.cluster.submitted import as_submitted
from longhaul.config.layers import layer_of
from longhaul.config.load import config_of, load_config
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError
from longhaul.plan.targets import Plan
from longhaul.upkeep.naming import Naming, Variant

STATE = Path(".snakemake", "longhaul")
# Where these rules lie. workflow.basedir is the folder of whichever Snakefile loaded them.
WORKFLOW = Path(workflow.current_basedir.get_path_or_uri(secret_free=True)).parent
# Their name in someone else's Snakefile, if they are a module there.
MODULE = None if workflow.modifier.is_main_snakefile() else __name__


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
            files = [Path("config", "config.yaml"), *given.configfiles]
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
            plan = Plan(read, STATE, dry_run=workflow.output_settings.dryrun)
        given = workflow.config_settings
        variant = Variant(given.configfiles, given.config or {}, MODULE)
        plans[MODULE] = read, plan, Naming(plan, read.store, variant)
    return plans[MODULE]


settings, plan, naming = make_plan()


def asked_for(files):
    """`local` keeps a module's prefix off them, since the plan has put it where it belongs."""
    # Snakemake makes no missing file for a user's rule whose output is there, unless it is forced.
    workflow.dag.forcefiles.update(file for file in files if file.endswith(".done"))
    return [local(file) for file in files]


def files_for(needs, *name):
    """Plan what `needs` asks for. A real command also records it in the store, against gc."""
    if not workflow.is_main_process:
        return []
    with one_message():
        if workflow.output_settings.dryrun:
            return needs(plan, *name)
        return naming.files_for(lambda plan: needs(plan, *name))


def target(needs, *name):
    """The input of a target. It is planned only if that target is asked for."""
    return lambda wildcards: asked_for(files_for(needs, *name))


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


def environment(wildcards):
    return str(WORKFLOW / "envs" / f"{planned(wildcards).environment}.yaml")


def job_command():
    """Under --sdm conda the libraries are the environment's; longhaul itself is always this one."""
    python = "python" if workflow.deployment_settings.deployment_method else sys.executable
    script = WORKFLOW / "scripts" / "job.py"
    return shlex.join([python, str(script), str(Path(longhaul.__file__).parent)])


def end_promptly():
    """Python would wait a second for the scheduler's last timer, and then sweep all its objects."""
    if not MODULE:
        gc.freeze()
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and "JobScheduler" in repr(thread.function):
                thread.cancel()


def also_in_a_module(event, handler):
    """Snakemake calls only the main Snakefile's handlers."""
    served = vars(workflow).setdefault("longhaul_handlers", set())
    if (MODULE, event) not in served:
        served.add((MODULE, event))
        earlier = getattr(workflow, event)
        setattr(workflow, event, lambda log: (handler(), earlier(log)))
