"""This process's place in the job that torchrun launched: its rank, its device and its process group."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gtscale.config import Config
from gtscale.errors import UserError
from gtscale.runtime import torchrun
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.signals import LoopState, handle_stop_signals
from gtscale.runtime.waiting import waiting
from gtscale.runtime.watchdog.heartbeats import open_store
from gtscale.runtime.watchdog.watchdog import TORCH_TIMEOUT_MARGIN, Watchdog


@dataclass(frozen=True)
class Job:
    """One rank's handle on the job. Every rank must call its collective methods, in the same order."""

    collectives: Collectives
    device: torch.device
    loop_state: LoopState = field(default_factory=LoopState, compare=False)

    @property
    def rank(self) -> int:
        return self.collectives.rank

    @property
    def world_size(self) -> int:
        return self.collectives.size

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the one that prints and writes files."""
        return self.rank == 0

    @waiting()
    def all_gather(self, *values: float) -> list[list[float]]:
        """Return, for each of `values`, the list of what each rank passed. This waits for the device."""
        row = torch.tensor([values], dtype=torch.float64, device=self.device)
        return self.collectives.concatenate(row, [1] * self.world_size).T.tolist()

    def all_gather_counts(self, count: int) -> list[int]:
        """Return every rank's `count`, in the order of the ranks. This waits for the device."""
        return [int(each) for each in self.all_gather(count)[0]]

    @waiting()
    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's `value`, after a round trip through JSON."""
        text = json.dumps(value).encode()
        sizes = self.all_gather_counts(len(text))
        texts = self.collectives.concatenate(self._tensor(text), sizes).cpu().split(sizes)
        return [json.loads(piece.numpy().tobytes()) for piece in texts]

    @waiting()
    def broadcast(self, content: bytes) -> bytes:
        """Return rank 0's `content` on every rank."""
        if self.world_size == 1:
            return content
        size = int(self.all_gather(len(content))[0][0])
        shared = self._tensor(content if self.is_main else bytes(size))
        return self.collectives.all_reduce(shared).cpu().numpy().tobytes() if size else b""

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.all_gather(0)

    @contextmanager
    def raising_together(self) -> Iterator[None]:
        """Raise on every rank if the block, which calls no collective, raises on the main rank."""
        try:
            yield
        except Exception as error:
            is_mistake = isinstance(error, UserError)
            self.broadcast(json.dumps([is_mistake, str(error) if is_mistake else repr(error)]).encode())
            raise
        if failure := self.broadcast(b""):
            is_mistake, text = json.loads(failure)
            raise UserError(text) if is_mistake else RuntimeError(f"rank 0 raised {text}")

    def _tensor(self, content: bytes) -> torch.Tensor:
        return torch.tensor(np.frombuffer(content, np.uint8), device=self.device)


@contextmanager
def join(config: Config) -> Iterator[Job]:
    """Join the launcher's other ranks, or make a job of this process alone, and yield the `Job`.

    During the block, SIGTERM, SIGUSR1, SIGHUP and Ctrl-C are requests to stop, and a watchdog ends this process if
    another rank fails.
    """
    launched = torchrun.is_launched()
    device, backend = own_device(config)
    loop_state = LoopState()
    with handle_stop_signals(loop_state, has_watchdog=launched):
        if not launched:
            yield Job(Collectives(), device, loop_state)
            return
        watchdog = Watchdog(loop_state, config.parallel.timeout)
        watchdog.start()
        job = Job(connect(init_process_group(config, device, backend), device), device, loop_state)
        yield job
        # An error skips the rest, which would wait for ranks that are not coming.
        job.barrier()
        watchdog.close()
        job.barrier()  # Only now may a rank exit without being taken for dead.
        if job.world_size > 1:
            dist.destroy_process_group()


def own_device(config: Config) -> tuple[torch.device, str]:
    """Check the launch, make this rank's device the current one, and return what `choose_device` does."""
    if torchrun.world_size() > 1 and not torchrun.is_launched():
        raise UserError(
            f"WORLD_SIZE is {torchrun.world_size()}, but there is no {', '.join(torchrun.missing_variables())}. "
            "Launch with torchrun, or unset WORLD_SIZE for one rank."
        )
    device, backend = choose_device(config)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, backend


@waiting()
def init_process_group(config: Config, device: torch.device, backend: str) -> dist.ProcessGroup | None:
    """Make torch's default process group from torchrun's variables, or return None if there is one rank."""
    rank, world_size = torchrun.global_rank(), torchrun.world_size()
    if world_size == 1:
        return None
    seconds = config.parallel.timeout + TORCH_TIMEOUT_MARGIN
    store = open_store(seconds)
    backend = agreed_backend(store, rank, world_size, backend)
    # Otherwise a transfer's kernel queues behind the attention kernel that it was meant to run beside.
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=seconds),
        device_id=device if backend == "nccl" else None,
    )
    return dist.group.WORLD


def agreed_backend(store: dist.Store, rank: int, ranks: int, own: str) -> str:
    """Return "nccl" if that is every rank's `own` backend, or else "gloo": a host may have too few GPUs, or none."""
    store.set(f"backend/{rank}", own)
    if set(store.multi_get([f"backend/{other}" for other in range(ranks)])) == {b"nccl"}:
        return "nccl"
    if own == "nccl" and torchrun.local_rank() == 0:
        warnings.warn("some rank on another host has no GPU of its own, so the job talks over Gloo", stacklevel=1)
    return "gloo"


def choose_device(config: Config) -> tuple[torch.device, str]:
    """Return this rank's device, and the backend that its host could use. NCCL needs a GPU for each rank."""
    local_rank, local_ranks = torchrun.local_rank(), len(torchrun.local_ranks())
    gpus = 0 if config.train.device == "cpu" else torch.cuda.device_count()
    if config.train.device == "cuda" and not gpus:
        raise UserError(f"train.device is cuda, but torch {torch.__version__} sees no GPU. Set train.device=cpu.")
    if gpus and not torch.cuda.is_available():  # The count comes from the management library, not from CUDA.
        raise UserError(
            f"This host has GPUs, but CUDA {torch.version.cuda} cannot start on them, usually because the driver is "
            "too old. Install a torch built for the CUDA version that nvidia-smi shows, or set train.device=cpu."
        )
    cpu_ranks = config.parallel.cpu_ranks
    gpu_ranks = local_ranks - cpu_ranks
    if gpu_ranks < 0:
        raise UserError(f"parallel.cpu_ranks is {cpu_ranks}, but this host has {local_ranks} ranks. Lower it.")
    if not gpus or local_rank >= gpu_ranks:
        return torch.device("cpu"), "gloo"
    if gpu_ranks > gpus and local_rank == 0:
        warnings.warn(f"{gpu_ranks} ranks share {gpus} GPUs, so they talk over Gloo, which is slow", stacklevel=1)
    return torch.device("cuda", local_rank % gpus), "nccl" if gpu_ranks == local_ranks <= gpus else "gloo"
