#!/bin/bash
# Submit it from the root of the checkout: sbatch examples/deployment/slurm.sbatch [ARGUMENTS]
#SBATCH --job-name=multiworld
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --no-kill
set -euo pipefail

# Rank 0 runs on the first node, and hosts the store. Jobs that share a node need different ports.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
MULTIWORLD_SECRET=$(head -c 32 /dev/urandom | base64)
export MULTIWORLD_SECRET

# Without these three options, Slurm may end every task when one task or one node fails.
srun --kill-on-bad-exit=0 --wait=0 --no-kill python examples/deployment/worker.py "$@"
