# docs/clusters.md explains this. The config's `resources` take precedence over these.
executor: slurm
jobs: 100
# Jobs that do not depend on a failed one carry on while you are away.
keep-going: true
# default-resources:
#   slurm_account: my-project
#   slurm_partition: batch
#   runtime: 240
