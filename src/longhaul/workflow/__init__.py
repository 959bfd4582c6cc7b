"""What the rules in rules/ stand on. Only `adapter` imports Snakemake."""
