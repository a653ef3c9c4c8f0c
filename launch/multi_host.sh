#!/bin/bash
# Run on each host:  launch/multi_host.sh HOSTS HEAD[:PORT] CONFIG [key=value ...]
# HEAD is the address of one of the hosts. After a failure the ranks start again from the last checkpoint.
# PYTHON names the interpreter, RANKS the ranks on this host (default: its GPUs), RESTARTS the tries (3).
# torchrun reads any other option from PET_<OPTION>: PET_LOCAL_ADDR where this host's name does not resolve.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 HOSTS HEAD[:PORT] CONFIG [key=value ...]" >&2
    exit 2
fi
hosts=$1 head=$2 python=${PYTHON:-python}
shift 2

# A mistake in the config or the data shows here, once, and no rank waits for a long conversion.
"$python" -m gtscale prepare "$@"
ranks=${RANKS:-$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')}
# torchrun finds the head by its name alone, and waits in vain if HEAD is another address of that host.
is_head=1
"$python" -c 'import socket, sys; socket.create_server((sys.argv[1], 0))' "${head%:*}" 2>/dev/null || is_head=0

cpus=$(nproc)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # Otherwise a restart meets the last attempt's keys.

# Cut off from the head, torchrun waits until TCP gives up, long after its ranks have ended. A rank that it
# has not reaped for a minute gives it away.
end_stuck_launcher() {
    local stuck=0
    while sleep 1 && kill -0 $$ 2>/dev/null; do
        if [[ $(ps -o stat= --ppid $$) == *Z* ]]; then stuck=$((stuck + 1)); else stuck=0; fi
        if ((stuck == 60)); then
            echo "error: the ranks have ended and torchrun cannot reach $head: ending it" >&2
            kill -KILL $$
        fi
    done
}
if ((!is_head)); then end_stuck_launcher & fi

exec "$python" -m torch.distributed.run \
    --nnodes="$hosts" --nproc-per-node="$ranks" --max-restarts="${RESTARTS:-3}" \
    --rdzv-backend=c10d --rdzv-endpoint="$head" --rdzv-conf="is_host=$is_head" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m gtscale train "$@"
