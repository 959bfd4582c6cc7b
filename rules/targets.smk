# The targets of each dataset, experiment and sweep: download_NAME, train_NAME and so on.

from longhaul.plan.selection import sweep_targets, targets_of

for name, needs in (targets_of(pipeline.plan) | sweep_targets(pipeline.plan)).items():

    rule:
        name:
            name
        input:
            pipeline.target(needs),

    # Snakemake leaves each rule's function here, and copies all globals to print each job.
    globals().pop(f"__{name}", None)
