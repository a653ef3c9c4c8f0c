"""Several ranks for a test: threads that share a store, or real processes under torchrun."""

import os
import socket
import subprocess
import sys

from gtscale.train.threads import run_on_threads as run_ranks

__all__ = ["launch", "run_ranks", "torchrun_command"]


def torchrun_command(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={count} --master-addr=127.0.0.1 --master-port={port}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


def launch(*arguments, ranks=1, cwd=None, env=None):
    """Runs `python ARGUMENTS`, or the same under torchrun."""
    command = [*(torchrun_command(ranks) if ranks > 1 else [sys.executable]), *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=environment)
