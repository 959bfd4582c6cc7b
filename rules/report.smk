# What people look at: copies in results/, and the report page.


use rule job as show with:
    output:
        ticket=touch(job_file("show", "done")),
    log:
        job_file("show", "log"),
    priority: 1
    localrule: True


use rule job as write_report with:
    output:
        ticket=touch(job_file("report", "done")),
    log:
        job_file("report", "log"),
    localrule: True


rule report:
    """Write results/report.html, with every experiment on it; and the timings and event logs."""
    input:
        target(Plan.report),
