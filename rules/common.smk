# Reads the config into a plan, and gives the rules their view of it.

import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import longhaul
from longhaul.cluster.submitted import as_submitted
from longhaul.config.load import load_config
from longhaul.config.settings import Config
from longhaul.errors import LonghaulError
from longhaul.plan.targets import Plan

STATE = Path(".snakemake", "longhaul")


@contextmanager
def one_message():
    """Snakemake would wrap an exception in a traceback."""
    try:
        yield
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def read_config():
    # A job that Snakemake starts elsewhere reads this file again. It must not see later edits
    # to the config, and needs none: its description was frozen when it was planned.
    if not workflow.is_main_process:
        return Config()
    given = workflow.config_settings
    files = [Path("config", "config.yaml"), *given.configfiles]
    return load_config(as_submitted(files), given.config)


with one_message():
    plan = Plan(read_config(), STATE, dry_run=workflow.output_settings.dryrun)


def target(needs, *name):
    """The input of a target. It is planned only if that target is asked for."""

    def files(wildcards):
        with one_message():
            return needs(plan, *name)

    return files


def job_file(stage, ending):
    """See longhaul/plan/jobs.py for why a job's output is a ticket and not its receipt."""
    return str(STATE / "runs" / "{run}" / stage / f"{{job}}.{ending}")


def planned(wildcards):
    with one_message():
        return plan.jobs.planned(wildcards.run, wildcards.job)


def environment(wildcards):
    return str(Path(workflow.basedir, "envs", f"{planned(wildcards).environment}.yaml"))


def job_command():
    """Under --sdm conda the libraries are the environment's; longhaul itself is always this one."""
    python = "python" if workflow.deployment_settings.deployment_method else sys.executable
    script = Path(workflow.basedir, "scripts", "job.py")
    return shlex.join([python, str(script), str(Path(longhaul.__file__).parent)])
