# Users' own stages, and the success conditions of any stage.


use rule job as own_stage with:
    output:
        ticket=touch(job_file("run", "done")),
    log:
        job_file("run", "log"),


use rule job as success with:
    output:
        ticket=touch(job_file("success", "done")),
    log:
        job_file("success", "log"),
    # A check is not worth a wait in the queue.
    localrule: True


for name in plan.with_stages:

    rule:
        name:
            f"run_{name}"
        input:
            target(Plan.run, name),


# With no model, an experiment's stages are its training and its inference.
for experiment in plan.runs:
    for stage in () if experiment in plan.experiments else ("train", "infer"):

        rule:
            name:
                f"{stage}_{experiment}"
            input:
                target(Plan.results, experiment),
