# Getting a dataset's files: download → decompress, or simulate.


rule download:
    """Fetch a file, a list of files, a git checkout or a reference dataset."""
    input:
        unpack(reads()),
    output:
        receipt("download"),
    log:
        log_file("download/{task}"),
    # Compute nodes often have no internet.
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


rule decompress:
    """Unpack an archive or a compressed file."""
    input:
        unpack(reads("file")),
    output:
        receipt("decompress"),  # files/
    log:
        log_file("decompress/{task}"),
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


rule simulate:
    """Generate a file with a model's simulation."""
    input:
        unpack(reads()),
    output:
        receipt("simulate"),  # files/
    log:
        log_file("simulate/{task}"),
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
