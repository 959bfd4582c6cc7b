# The targets for all points of a sweep.

from longhaul.plan.sweeps import sweep_targets

for name, needs in sweep_targets(plan).items():

    rule:
        name:
            name
        input:
            target(needs),
