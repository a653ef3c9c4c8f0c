"""Joins a job from a user's script, which goes on afterwards, and may already have a process group of its own."""

import atexit
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

import torch
import torch.distributed as dist

from gtscale.config import Config
from gtscale.errors import UserError
from gtscale.runtime import torchrun
from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job, init_process_group, own_device
from gtscale.runtime.signals import LoopState, Stopped, handle_stop_signals
from gtscale.runtime.watchdog.watchdog import Watchdog, is_watching

_joins = count(1)  # Every rank joins equally often, so the count names this job's keys in the store.


def script_world_size() -> int:
    """Return the number of ranks that `join_from_script` will find."""
    return dist.get_world_size() if dist.is_initialized() else torchrun.world_size()


@contextmanager
def join_from_script(config: Config) -> Iterator[Job]:
    """Yield the `Job`, as `join` does for a command, but let an exception out and leave the process as it was.

    The process group, once made, stays for later calls. A stop by Ctrl-C becomes `KeyboardInterrupt`, and a stop by
    another signal `SystemExit`. The script's random numbers go on as if the block had drawn none.
    """
    if is_watching():
        raise UserError("A callback runs on one rank, so it cannot predict or train. Do that after gtscale.fit.")
    device, backend = own_device(config)
    if dist.is_initialized() and dist.get_backend() == "nccl" and device.type != "cuda":
        raise UserError("The process group uses NCCL, which cannot carry the CPU's tensors. Set train.device=cuda.")
    loop_state, launched = LoopState(), torchrun.is_launched()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(handle_stop_signals(loop_state, has_watchdog=launched, goes_on=True))
            if launched:
                stack.enter_context(_watched(loop_state, config.parallel.timeout))
                if not dist.is_initialized() and init_process_group(config, device, backend) is not None:
                    atexit.register(_destroy_process_group)
            job = Job(connect(dist.group.WORLD if script_world_size() > 1 else None, device), device, loop_state)
            yield job
            job.barrier()
        if launched:
            job.barrier()  # Only now may a rank exit without being taken for dead.
    except Stopped as stop:
        if stop.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt(str(stop)) from None
        if torchrun.global_rank() == 0:
            print(stop, file=sys.stderr)
        raise SystemExit(stop.status) from None


@contextmanager
def _watched(loop_state: LoopState, timeout: float) -> Iterator[None]:
    watchdog = Watchdog(loop_state, timeout, name=f"call-{next(_joins)}")
    watchdog.start()
    try:
        if dist.is_initialized() and not watchdog.all_arrive():  # Before that, the ranks may still be starting.
            print(
                f"rank {torchrun.global_rank()} is waiting for the other ranks, which must all make the same calls of "
                "gtscale.fit and Run.predict",
                file=sys.stderr,
                flush=True,
            )
        yield
    except BaseException as error:
        watchdog.close_after(error)
        raise
    watchdog.close()


def _destroy_process_group() -> None:
    if dist.is_initialized():  # The script may have done it.
        dist.destroy_process_group()
