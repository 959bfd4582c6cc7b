# From shards to a model. The shards of several datasets are joined first.


use rule job as join with:
    output:
        ticket=touch(job_file("join", "done")),
    log:
        job_file("join", "log"),


use rule job as train with:
    output:
        ticket=touch(job_file("train", "done")),
    log:
        job_file("train", "log"),
