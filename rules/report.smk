# What people look at: copies in results/, and the report page.


use rule job as show with:
    output:
        ticket=touch(job_file("show", "done")),
    log:
        job_file("show", "log"),
    priority: 1


use rule job as write_report with:
    output:
        ticket=touch(job_file("report", "done")),
    log:
        job_file("report", "log"),


localrules:
    show,
    write_report,


rule report:
    """Write results/report.html, with every experiment on it."""
    input:
        target(Plan.report),
