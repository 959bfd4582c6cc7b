# Snakemake reads this on every command, and lays it over any --profile.
cores: all
# Keys decide what runs, and each job says why. Snakemake's own reason would always be "forced".
quiet: [reason, host]
# The jobs are few and long: there is nothing for a solver to gain.
scheduler: greedy
