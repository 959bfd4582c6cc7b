# The rest of results/, whose file names are not known in advance.


rule publish:
    """Copy a user's stage, a scan's labels or an export from the store to results/."""
    input:
        waits_for("publish/{stage}/{name}"),
    output:
        flag_file("publish/{stage}/{name}"),
    log:
        log_file("publish/{stage}/{name}"),
    wildcard_constraints:
        stage="(?!train/|infer/)[^/]+",
        name=".+",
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


rule result_file:
    """Lets a target or a user's rule name any published file, such as a TIFF."""
    input:
        pipeline.result_file,
    output:
        pipeline.files.any_published(),
    log:
        log_file("result_file/{file}"),
    wildcard_constraints:
        file=pipeline.files.in_results,
    localrule: True
    conda:
        conda_env
    message:
        "find {wildcards.file}: it is asked for by name"
    shell:
        "[ -f {output:q} ] || {{ echo Error: {output:q} is not among the results. Correct its name. "
        "| tee {log:q} >&2; exit 1; }}"


rule result_path:
    """The same for a folder. That cannot be an output, since other rules' outputs are in it."""
    input:
        pipeline.result_path,
    output:
        flag_file("result_path/{file}"),
    log:
        log_file("result_path/{file}"),
    wildcard_constraints:
        file=".+",
    localrule: True
    conda:
        conda_env
    params:
        path=pipeline.files.path_in_results,
    message:
        "find {wildcards.file}: it is asked for by name"
    shell:
        "[ -e {params.path:q} ] || {{ echo Error: {params.path:q} is not among the results. "
        "Correct its name. | tee {log:q} >&2; exit 1; }}; touch {output:q}"
