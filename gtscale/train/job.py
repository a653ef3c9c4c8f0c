"""This process's place in the job that torchrun launched: its rank, its device and its process group."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist

from gtscale.config import Config
from gtscale.errors import UserError
from gtscale.parallel.collectives import Collectives, connect


@dataclass(frozen=True)
class Job:
    collectives: Collectives
    device: torch.device

    @property
    def rank(self) -> int:
        return self.collectives.rank

    @property
    def ranks(self) -> int:
        return self.collectives.size

    @property
    def leads(self) -> bool:
        """One rank prints and writes files."""
        return self.rank == 0

    def from_each(self, *values: float) -> list[list[float]]:
        """For each value, what every rank passed. Every rank must call it; it waits for the device."""
        row = torch.tensor([values], dtype=torch.float64, device=self.device)
        return self.collectives.concatenate(row, [1] * self.ranks).T.tolist()


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@cache
def job_store() -> dist.Store:
    """torchrun's key-value store. It outlives a restart, so each attempt gets keys of its own."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"gtscale/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def join(config: Config) -> Iterator[Job]:
    device, backend = choose_device(config)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launched_ranks() == 1:
        yield Job(Collectives(), device)
        return
    dist.init_process_group(
        backend,
        store=job_store(),
        rank=int(os.environ["RANK"]),
        world_size=launched_ranks(),
        device_id=device if backend == "nccl" else None,
    )
    yield Job(connect(dist.group.WORLD, device), device)
    dist.destroy_process_group()  # Not after an error: it would wait for ranks that are not coming.


def choose_device(config: Config) -> tuple[torch.device, str]:
    """This rank's device, and the backend of the process group. NCCL needs a GPU of its own for every rank."""
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = 0 if config.train.device == "cpu" else torch.cuda.device_count()
    if config.train.device == "cuda" and not gpus:
        raise UserError(
            f"train.device is cuda, but torch {torch.__version__} sees no GPU: set train.device=cpu"
        )
    gpu_ranks = local_ranks - config.parallel.cpu_ranks
    if gpu_ranks < 0:
        raise UserError(
            f"parallel.cpu_ranks is {config.parallel.cpu_ranks}, but this host has {local_ranks} ranks"
        )
    if not gpus or local_rank >= gpu_ranks:
        return torch.device("cpu"), "gloo"
    if gpu_ranks > gpus and local_rank == 0:
        warnings.warn(
            f"{gpu_ranks} ranks share {gpus} GPUs, so they talk over Gloo, which is slow", stacklevel=1
        )
    return torch.device("cuda", local_rank % gpus), "nccl" if gpu_ranks == local_ranks <= gpus else "gloo"
