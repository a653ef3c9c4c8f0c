"""A timer lets a group of ranks time the same work together, and agree on every result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from gtscale.kernels.stopwatch import Stopwatch, sparse_work
from gtscale.runtime.collectives import Collectives

SHORTEST = 1e-12  # Stands in for a difference of two timings that noise has made negative.
_CYCLES_A_SECOND = 1.8e9  # of a GPU, roughly
_STEP_LAUNCHING_SECONDS = 0.15  # A host can queue a whole step in this time, even while it is being recorded.


@dataclass(frozen=True)
class Budget:
    """How long a profile may take. A sweep of sizes goes on while one run of the next size stays under its limit."""

    passes: int  # A machine's speed drifts, so repeats far apart are worth the most.
    total_seconds: float  # No further pass begins that would end later.
    seconds: float  # to keep repeating a short sample, after one run to warm up
    longest_transfer: float  # seconds, like the next two
    longest_sparse: float
    longest_dense: float
    edges: int  # of a sample on a CPU


FULL = Budget(7, 100, 0.04, longest_transfer=0.4, longest_sparse=0.4, longest_dense=2.0, edges=2**18)
QUICK = Budget(1, 0, 0.015, longest_transfer=0.15, longest_sparse=0.2, longest_dense=1.0, edges=2**18)
PROBE = Budget(1, 0, 0.005, longest_transfer=0.05, longest_sparse=0.04, longest_dense=0.15, edges=2**16)


@dataclass(frozen=True)
class Timer:
    """Times work on a group of ranks, which must all make the same calls."""

    collectives: Collectives
    device: torch.device
    budget: Budget
    memory_bytes: int  # that a rank may use for a sample
    all_gpus: bool = False
    any_gpu: bool = False

    @property
    def scale(self) -> int:
        """How much larger samples are than a CPU's. A GPU needs more work before launches stop mattering."""
        return 32 if self.all_gpus else 1

    def slowest(self, values: Sequence[float]) -> NDArray[np.float64]:
        """Return the largest of each value over the ranks. No rank returns before all have called it."""
        row = torch.tensor(values, dtype=torch.float64, device=self.device)
        return self.collectives.all_reduce(row, dist.ReduceOp.MAX).cpu().numpy()

    def repeat(self, run: Callable[[], Sequence[float]]) -> list[float]:
        """Call `run` several times, and return the median of each time that it returns, taken from the slowest rank."""
        self.slowest(run())
        runs: list[NDArray[np.float64]] = []
        while not runs or (np.sum(runs) < self.budget.seconds and len(runs) < 20):
            runs.append(self.slowest(run()))
        return np.maximum(np.median(runs, axis=0), SHORTEST).tolist()

    def barrier(self) -> None:
        self.slowest([0])

    def time(self, work: Callable[[], object]) -> float:
        """Return the median seconds of `work` on the slowest rank."""
        return self.repeat(lambda: [self.clock(work)[0]])[0]

    def clock(self, work: Callable[[], object]) -> tuple[float, float]:
        return clock(work, self.device)


def head_start(device: torch.device, seconds: float = _STEP_LAUNCHING_SECONDS) -> None:
    """Make a GPU sleep while the host queues the work that follows, whose timings then leave out the launches."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


def clock(work: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Return this rank's seconds for one call: all of them, and those in kernels over edges."""
    whole, sparse_work.on = Stopwatch(on=True), True
    try:
        with whole.section(device):
            work()
    finally:
        sparse_work.on = False
    return whole.take(), sparse_work.take()
