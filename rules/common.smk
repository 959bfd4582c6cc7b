# Reads the config, and defines what the rules share. docs/snakemake.md explains the design.
#
# A task is one stage with its settings and inputs, and {task} is its name and key, as in
# ptychonn-3fa9c2d07be41a55. Its job writes to store/<stage>/{task}/, and a receipt last. Projects
# share a store, so the rule's declared output is this project's copy of that receipt.

from longhaul.importing import import_module

import_module("longhaul.workflow.pipeline")  # quicker than the statement alone

from longhaul.workflow.pipeline import COMMAND_VARIABLE, load_pipeline

pipeline = load_pipeline(workflow, config, __name__)

receipt, log_file, reads = pipeline.files.receipt, pipeline.files.log, pipeline.reads
flag_file, published, waits_for = pipeline.files.flag, pipeline.files.published, pipeline.waits_for
# For users' rules: result("ptychonn/model.pt") is that file in this config's results folder.
result = pipeline.files.result

conda_env, task_threads = pipeline.job.environment, pipeline.job.threads
JOB_PARAMS, TASK_RESOURCES = pipeline.job.params, pipeline.job.resources
# scripts/job.py, on the description that was written when the job was planned.
RUN_JOB = "{params.command} {params.description:q} --log {log:q}"
RUN_TASK = RUN_JOB + " --threads {threads} {params.spread}"


envvars:
    COMMAND_VARIABLE,
