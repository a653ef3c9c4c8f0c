"""Several ranks for a test: threads that share a store, or real processes under torchrun."""

import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist


def run_ranks(count, function):
    """The results of `function(group)` on `count` threads, each a rank of a Gloo group on loopback."""
    store, results, errors = dist.HashStore(), [None] * count, []

    def rank_main(rank):
        try:
            torch.set_num_threads(1)
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = timedelta(seconds=60)
            gloo = dist.ProcessGroupGloo(store, rank, count, options)
            group = dist.ProcessGroup(store, rank, count)
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
            results[rank] = function(group)
            group.barrier().wait()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=rank_main, args=(rank,), daemon=True) for rank in range(count)]
    threads_before = torch.get_num_threads()
    for thread in threads:
        thread.start()
    while not errors and (alive := [thread for thread in threads if thread.is_alive()]):
        alive[0].join(0.05)
    torch.set_num_threads(threads_before)
    if errors:
        raise errors[0]
    return results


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
