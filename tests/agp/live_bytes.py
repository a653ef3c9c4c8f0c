"""The most bytes of tensors alive at once: what CUDA's peak would be, counted on the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer
from tests.ranks import run_ranks


class LiveBytes(TorchDispatchMode):
    """Counts what this thread's operators allocate while it is on."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._seen = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._seen.update(self._storages((args, kwargs)))
        result = operator(*args, **(kwargs or {}))
        for storage in self._storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _freed(self, size):
        self.now -= size

    @staticmethod
    def _storages(tree):
        return [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def measure_step(workload, ranks):
    """Return, for each rank, the bytes that the trainer's second step sends and holds, and the number of weights."""

    def measure(group):
        job = Job(connect(group, torch.device("cpu")), torch.device("cpu"))
        trainer = Trainer(workload.config, workload.dataset, job)
        trainer.backward(1)
        trainer.model.zero_grad()
        before = job.collectives.bytes_sent
        with LiveBytes() as live:
            trainer.backward(2)
        return job.collectives.bytes_sent - before, live.peak, sum(p.numel() for p in trainer.model.parameters())

    return zip(*run_ranks(ranks, measure), strict=True)
