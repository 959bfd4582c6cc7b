# From shards to a model in results/.


rule join:
    """Join the shards of an experiment that has several datasets."""
    input:
        unpack(reads("samples")),
    output:
        receipt("join"),  # manifest.json, *.h5
    log:
        log_file("join/{task}"),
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


rule train:
    """Train a model on shards, from scratch or from another training's weights."""
    input:
        unpack(reads("samples", "init_from")),
    output:
        receipt("train"),  # model.pt, last.pt, history.csv
    log:
        log_file("train/{task}"),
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


rule publish_model:
    """Copy the best and the last weights, and the history, from the store to results/."""
    input:
        waits_for("publish/train/{experiment}", lambda plan, w: plan.train(w.experiment)),
    output:
        flag_file("publish/train/{experiment}"),
        published("{experiment}/model.pt"),
        published("{experiment}/last.pt"),
        report(published("{experiment}/history.csv"), category="{experiment}"),
    log:
        log_file("publish/train/{experiment}"),
    wildcard_constraints:
        experiment=pipeline.files.experiments,
    priority: 1
    localrule: True
    conda:
        conda_env
    params:
        **JOB_PARAMS,
    message:
        "{params.why}"
    shell:
        RUN_JOB
