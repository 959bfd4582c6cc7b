# OLCF's Frontier. UNTRIED: it follows docs.olcf.ornl.gov, and has never been run there.
#
# Install a ROCm build of torch, or add --sdm conda. Name your project in the config's
# `resources.account`, keep the project folder on Orion, and check it all with:
#   longhaul doctor --profile profiles/frontier
#
# Every job gets whole nodes. Each has four MI250X, which count as 8 GPUs:
#   resources: {gpus: 16, nodes: 2}
executor: slurm
# A user may have 100 jobs in the queue, and `longhaul submit` takes two.
jobs: 90
keep-going: true
# Add the version of ROCm that your torch is built for. MIOpen's cache fails on a shared file
# system, and hsn0 is the Slingshot network.
precommand: >-
  module load PrgEnv-gnu rocm craype-accel-amd-gfx90a;
  export MIOPEN_USER_DB_PATH=/tmp/miopen-$USER MIOPEN_CUSTOM_CACHE_DIR=/tmp/miopen-$USER;
  export NCCL_SOCKET_IFNAME=hsn0
default-resources:
  slurm_partition: batch
  # The limit for up to 91 nodes. A longer training is requeued.
  runtime: 120
  mem_mb: 0
  # 56 of a node's 64 cores are for jobs.
  cpus_per_gpu: 7
  gpu_env: rocm
