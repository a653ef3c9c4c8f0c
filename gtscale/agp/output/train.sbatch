#!/bin/bash
# Trains under Slurm, and goes on from its checkpoint after a time limit, a preemption or a failed rank.
# Options on sbatch's command line replace those below; add your site's --partition and --account.
# Without --mem, a job gets the site's default memory, even on a node of its own. With 0 it gets all of the node's.
# PYTHON names the interpreter, RANKS the ranks on each node (default: its GPUs), RESTARTS the tries (3).
#SBATCH --job-name=gtscale
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --mem=0
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

job=("$@") # CONFIG [key=value ...]
python=${PYTHON:-python}
cpus=${SLURM_CPUS_PER_TASK:-1}
# With "gpu", torchrun counts the GPUs inside the step. Out here, an exclusive node shows all that it has.
ranks=${RANKS:-gpu}
[[ $ranks != gpu || ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || ranks=1

# Untrapped, either signal would end this script. A trap lets the command in the foreground finish first.
out_of_time='' stopped='' step=''
trap 'out_of_time=1; [[ -z $step ]] || kill -USR1 "$step" || :' USR1 # srun passes it on to the ranks.
trap 'stopped=1' TERM # Slurm signals the ranks itself. Stay until they have saved.
end() {
    if [[ $out_of_time ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
    exit "$1"
}

# A fault of a node's driver, GPUs or installation shows here, after the node's number. It may be in an unused part.
srun --cpus-per-task="$cpus" --label "$python" -m gtscale doctor || echo "warning: gtscale doctor failed; see above" >&2
# A mistake in the config or the data shows here, once, and no rank waits for a long conversion.
[[ $stopped ]] || "$python" -m gtscale prepare "${job[@]}"
if [[ $out_of_time || $stopped ]]; then
    echo "stopped by a signal before training began: if the time ran out, raise --time" >&2
    end 1
fi

share=${ranks/gpu/${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-}}}
share=${share##*:} # A request may name the kind of GPU, as in a100:4.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > share ? cpus / share : 1))}
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # Otherwise a restart meets the last attempt's keys.
# The ranks have this many seconds to end their step and save. torch 2.11 ignores it, and allows 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100

srun --cpus-per-task="$cpus" --kill-on-bad-exit=1 "$python" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" --max-restarts="${RESTARTS:-3}" \
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m gtscale train "${job[@]}" &
step=$!

until wait "$step"; do # A trap interrupts wait, so ask whether srun has really ended.
    status=$?
    kill -0 "$step" 2>/dev/null || end "$status"
done
