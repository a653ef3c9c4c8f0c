"""These functions describe the hardware that this process runs on."""

import platform
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from gtscale.agp.cluster.schema import Hardware
from gtscale.memory_limit import host_limit
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.torchrun import local_world_size


def local_hardware(device: torch.device, ranks: int) -> Hardware:
    """Describe the hardware of a job of `ranks` ranks, as this rank sees it."""
    here = partial(Hardware, ranks=ranks, ranks_per_host=min(local_world_size() or ranks, ranks))
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return here(device="cuda", name=card.name, memory_bytes=card.total_memory)
    threads, memory = torch.get_num_threads(), int(host_limit().bytes)
    return here(device="cpu", name=processor(), memory_bytes=memory, shared_memory=True, threads=threads)


def common_hardware(collectives: Collectives, device: torch.device) -> Hardware:
    """Describe the hardware with the least memory and ranks a host of any rank, so that all sample alike."""
    own = local_hardware(device, collectives.size)
    values = torch.tensor([own.memory_bytes, own.ranks_per_host], device=device)
    memory, per_host = collectives.all_reduce(values, dist.ReduceOp.MIN).tolist()
    return own.model_copy(update={"memory_bytes": memory, "ranks_per_host": per_host})


def processor() -> str:
    """Return the name of the CPU's model."""
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
