# The report page.

from longhaul.plan.targets import Plan


rule write_report:
    """Write one page with every experiment on it, the timings, and the event logs."""
    input:
        pipeline.report_inputs,
    output:
        flag_file("report/page"),
        published("report.html"),
        published("timings.csv"),
    log:
        log_file("report/page"),
    localrule: True
    conda:
        conda_env
    params:
        **JOB_PARAMS,
    message:
        "{params.why}"
    shell:
        RUN_JOB


rule report:
    """Train and infer every experiment, and write results/report.html."""
    input:
        pipeline.target(Plan.report),
