#!/bin/bash
# One launcher on each node: sbatch examples/deployment/slurm_run.sbatch SCRIPT [ARGUMENTS]
#SBATCH --job-name=multiworld
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
# Two minutes before the time limit, the replicas get SIGTERM while the store still runs.
#SBATCH --signal=TERM@120
set -euo pipefail

replicas=2 # On each node.
MULTIWORLD_SECRET=$(head -c 32 /dev/urandom | base64)
export MULTIWORLD_SECRET

# The store runs beside this script, on the first node. The launchers wait for it.
store=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$((20000 + SLURM_JOB_ID % 10000))
multiworld store --listen "$store" &
trap 'kill $!' EXIT

# Without these three options, Slurm may end every launcher when one launcher or one node fails.
srun --kill-on-bad-exit=0 --wait=0 --no-kill \
  multiworld run --store "$store" --run-id "$SLURM_JOB_ID" --grace-period 100 \
  --replicas $replicas --initial-size $((replicas * SLURM_JOB_NUM_NODES)) "$@"
