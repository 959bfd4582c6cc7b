# Users' own stages, and the success conditions of any stage.


rule own_stage:
    """Run the shell commands of an entry in a `run` list."""
    input:
        unpack(reads("after", "stages", "files")),
    output:
        receipt("run"),  # files/
    log:
        log_file("run/{task}"),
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


rule success:
    """Check a task's success conditions. All that depends on the task waits for this."""
    input:
        unpack(reads("subject")),
    output:
        receipt("success"),
    log:
        log_file("success/{task}"),
    # A check is not worth a wait in the queue.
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
