# From files to samples: prepare → shard → export.

from longhaul import registry
from longhaul.stage import BUILT_IN


rule prepare:
    """Read a dataset's files as samples, and apply its steps, such as upsampling."""
    input:
        unpack(reads("files", "samples")),
    output:
        receipt("prepare"),  # manifest.json, *.h5
    log:
        log_file("prepare/{task}"),
    conda:
        conda_env
    threads: task_threads
    resources:
        **TASK_RESOURCES,
    params:
        **JOB_PARAMS,
    message:
        "{params.why}"
    shell:
        RUN_TASK


rule shard:
    """Split the samples into train, val and test, as HDF5 shards."""
    input:
        unpack(reads("samples")),
    output:
        receipt("shard"),  # manifest.json, *.h5
    log:
        log_file("shard/{task}"),
    conda:
        conda_env
    threads: task_threads
    resources:
        **TASK_RESOURCES,
    params:
        **JOB_PARAMS,
    message:
        "{params.why}"
    shell:
        RUN_TASK


rule export:
    """Give the shards checksums and provenance, as a reference dataset."""
    input:
        unpack(reads("samples")),
    output:
        receipt("export"),
    log:
        log_file("export/{task}"),
    # It only links the shards.
    localrule: True
    conda:
        conda_env
    threads: task_threads
    resources:
        **TASK_RESOURCES,
    params:
        **JOB_PARAMS,
    message:
        "{params.why}"
    shell:
        RUN_TASK


# The stages that models bring, such as PtychoNN's `reconstruct`, which makes its labels.
for model_stage in (stage for stage in registry.stages().values() if stage.name not in BUILT_IN):

    rule:
        name:
            model_stage.name
        input:
            unpack(reads("files")),
        output:
            receipt(model_stage.name),
        log:
            log_file(f"{model_stage.name}/{{task}}"),
        localrule: model_stage.local
        conda:
            conda_env
        threads: task_threads
        resources:
            **TASK_RESOURCES,
        params:
            **JOB_PARAMS,
        message:
            "{params.why}"
        shell:
            RUN_TASK
