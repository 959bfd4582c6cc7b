# From a URL to a trained model and its predictions. config/README.md lists the settings.

from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/fetch.smk"
include: "rules/prepare.smk"
include: "rules/train.smk"
include: "rules/infer.smk"
include: "rules/run.smk"
include: "rules/publish.smk"
include: "rules/report.smk"
include: "rules/targets.smk"


rule all:
    """Train and infer every experiment, and write the report."""
    default_target: not pipeline.module
    input:
        pipeline.target(Plan.report),
