# From a model to predictions, on its own dataset and on each further one.


use rule job as infer with:
    output:
        ticket=touch(job_file("infer", "done")),
    log:
        job_file("infer", "log"),


for experiment in plan.experiments:

    rule:
        name:
            f"infer_{experiment}"
        input:
            target(Plan.infer, experiment),
