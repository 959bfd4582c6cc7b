# From a model to predictions in results/, on its own dataset and on each further one.


rule infer:
    """Run a trained model on a dataset, and score and draw its predictions."""
    input:
        unpack(reads("model", "samples")),
    output:
        receipt("infer"),  # predictions.h5, metrics.json, reconstruction.png
    log:
        log_file("infer/{task}"),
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


rule publish_predictions:
    """Copy an inference to results/{experiment}/, or to results/{experiment}/{dataset}/."""
    input:
        waits_for("publish/infer/{place}", lambda plan, w: plan.infer_in(w.place)),
    output:
        flag_file("publish/infer/{place}"),
        published("{place}/predictions.h5"),
        report(published("{place}/metrics.json"), category="{place}"),
        report(published("{place}/reconstruction.png"), category="{place}"),
    log:
        log_file("publish/infer/{place}"),
    wildcard_constraints:
        place=pipeline.files.places,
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
