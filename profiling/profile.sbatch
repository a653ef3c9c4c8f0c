#!/bin/bash
# Profiles a cluster once, for `agp plan --cluster` and `parallel.cluster`:
#     sbatch profiling/profile.sbatch --out cluster.json
# Ask for as many nodes as your largest job will use (sbatch --nodes=4 ...): plans stop where the profile does,
# or are estimates from there on. Add your site's --partition and --account. Arguments go to `agp profile`.
# Without --mem, a job gets the site's default memory, even on a node of its own. With 0 it gets all of the node's.
# PYTHON names the interpreter, and RANKS the ranks on each node (default: its GPUs).
#SBATCH --job-name=agp-profile
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -euo pipefail

python=${PYTHON:-python}
cpus=${SLURM_CPUS_PER_TASK:-1}
# With "gpu", torchrun counts the GPUs inside the step. Out here, an exclusive node shows all that it has.
ranks=${RANKS:-gpu}
[[ $ranks != gpu || ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || ranks=1

# A fault of a node's driver, GPUs or installation shows here, after the node's number. It may be in an unused part.
srun --cpus-per-task="$cpus" --label "$python" -m gtscale doctor || echo "warning: gtscale doctor failed; see above" >&2

share=${ranks/gpu/${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-}}}
share=${share##*:} # A request may name the kind of GPU, as in a100:4.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > share ? cpus / share : 1))}

srun --cpus-per-task="$cpus" --kill-on-bad-exit=1 "$python" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" \
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" -m gtscale.agp profile "$@"
