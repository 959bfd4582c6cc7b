# NERSC's Perlmutter. UNTRIED: it follows docs.nersc.gov, and has never been run there.
#
# Name your project in the config's `resources.account`, keep the project folder in $SCRATCH, and
# check it all with: longhaul doctor --profile profiles/perlmutter
#
# Every job must say which kind of node it wants, so an experiment asks for GPUs like this:
#   resources: {gpus: 1, constraint: gpu}                           # 1 or 2 GPUs, on a shared node
#   resources: {gpus: 8, nodes: 2, constraint: gpu, qos: regular}   # whole nodes, of 4 GPUs each
#
# `longhaul submit` reads no profile: give it --sbatch=--constraint=cpu --sbatch=--qos=shared
executor: slurm
jobs: 100
keep-going: true
default-resources:
  # The QOS and the constraint choose the partition, so none is named. The site's default QOS is
  # debug, which is not for production.
  qos: shared
  constraint: cpu
  runtime: 240
  # A shared job's memory follows from its CPUs, and it must take 32 of them with each GPU.
  mem_mb: 0
  cpus_per_gpu: 32
