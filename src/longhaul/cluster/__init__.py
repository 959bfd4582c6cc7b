"""Running on SLURM: resource requests, job monitoring, time limits and resubmission."""
