# How a rule of the user's own reads a file in results/.
#
# No rule may name that file as its output: Snakemake would delete it first, and it may be the last
# copy. So the user's rule takes a link to it, which is made anew whenever the file is.

import os

from longhaul.plan.links import is_current, needed_for

LINKS = STATE / "links" / (MODULE or "main")


def result(name):
    """As an input, as in result("ptychonn/metrics.json"). The name may have wildcards."""
    return f"{LINKS}/{name}"


def shown_file(wildcards):
    return os.path.abspath(Path(settings.results, wildcards.name))


def link_needs(wildcards):
    link = result(wildcards.name)
    with one_message():
        files = needed_for(plan, wildcards.name) if workflow.is_main_process else []
    if not any(file.endswith(".done") for file in files) and is_current(
        link, shown_file(wildcards)
    ):
        # A rule whose input nothing can make steps aside, and leaves the link as a plain file.
        return local(f"{LINKS}.current")
    workflow.dag.forcefiles.add(link)
    return asked_for(files)


rule link_result:
    input:
        link_needs,
    output:
        local(result("{name}")),
    log:
        local(f"{LINKS}.logs/{{name}}"),
    localrule: True
    conda:
        str(WORKFLOW / "envs" / "cpu.yaml")
    params:
        file=shown_file,
    message:
        "link {wildcards.name}: a rule of yours reads it"
    shell:
        "if [ -e {params.file:q} ]; then ln -sfn {params.file:q} {output:q}; else "
        "echo Error: {params.file:q} is not among the results. Correct its name in result. "
        "| tee {log:q} >&2; exit 1; fi"
