#!/bin/bash
# Profiles a cluster once, for `agp plan --cluster` and `parallel.cluster`:
#     sbatch profiling/profile.sbatch --out cluster.json
# Ask for as many nodes as your largest job will use (sbatch --nodes=4 ...): plans stop where the profile does,
# or are estimates from there on. Add your site's --partition and --account. Arguments go to `agp profile`.
# PYTHON names the interpreter, and RANKS the ranks on each node (default: its GPUs).
#SBATCH --job-name=agp-profile
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --exclusive
#SBATCH --time=00:20:00
set -euo pipefail

ranks=${RANKS:-${SLURM_GPUS_ON_NODE:-1}}
cpus=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}

srun --cpus-per-task="$cpus" --kill-on-bad-exit=1 "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" -m gtscale.agp profile "$@"
