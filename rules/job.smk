# What all stages share. Each phase's file derives its rules from this one.


wildcard_constraints:
    run="[0-9a-f]+",
    job="[^/]+",


rule job:
    input:
        lambda wildcards: planned(wildcards).needs,
    output:
        ticket=touch(job_file("job", "done")),
    log:
        job_file("job", "log"),
    conda:
        environment
    threads: lambda wildcards: planned(wildcards).resources.threads or workflow.cores
    resources:
        runtime=lambda wildcards: planned(wildcards).resources.runtime,
        mem_mb=lambda wildcards: planned(wildcards).resources.mem_mb,
        gpu=lambda wildcards: planned(wildcards).resources.gpus or None,
    params:
        command=job_command(),
        why=lambda wildcards: planned(wildcards).message,
    message:
        "{params.why}"
    shell:
        "{params.command} {output.ticket:q} --log {log:q} --threads {threads}"
