# From shards to a model.


use rule job as train with:
    output:
        ticket=touch(job_file("train", "done")),
    log:
        job_file("train", "log"),


for experiment in plan.experiments:

    rule:
        name:
            f"train_{experiment}"
        input:
            target(Plan.train, experiment),
