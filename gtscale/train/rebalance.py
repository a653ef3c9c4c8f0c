"""Shard sizes that follow each rank's measured speed (after the CPU-GPU protocol of arXiv 2403.17092)."""

import time

import numpy as np

from gtscale.partition.partition import balanced_partition, rank_work
from gtscale.train.rank_data import layout_of
from gtscale.train.timing import StepCosts
from gtscale.train.trainer import Trainer

WINDOW = 3  # steps whose median is a rank's time
MIN_GAIN = 0.05  # of a step; less than this is noise


class Balancer:
    """Moves the bounds between shards, if the remaining steps would save more time than the move takes.

    Every rank sees the same measurements, so all decide alike. Results do not depend on the partition.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._head_groups = layout_of(trainer.config, trainer.job.world_size).head_groups
        self._times: list[list[float]] = []
        self._cost: float | None = None

    def observe(self, costs: StepCosts, steps_left: int) -> bool:
        """Note the costs of an epoch's step, perhaps rebalance, and return whether the shards have changed."""
        self._times.append(costs.computing)
        if len(self._times) <= WINDOW:  # The first step on new shards also builds what the kernels keep.
            return False
        times, trainer = np.median(self._times[-WINDOW:], axis=0), self._trainer
        del self._times[1:]
        partition = trainer.data.partition
        work = rank_work(trainer.dataset.offsets, partition, self._head_groups)
        speeds = np.maximum(work, work.sum() / 1000 / len(work)) / times  # An idle rank is tried again.
        gain = times.max() - work.sum() / speeds.sum()
        warming_up = max(max(self._times[0]) - times.max(), 0)  # GPUs tune their kernels for each new shard.
        cost = warming_up + (times.max() if self._cost is None else self._cost)
        if gain < MIN_GAIN * times.max() or gain * steps_left < cost:
            return False

        started = time.perf_counter()
        partition = balanced_partition(trainer.dataset.offsets, partition.order, speeds.tolist(), self._head_groups)
        trainer.reshard(trainer.config, partition)
        self._cost = max(trainer.job.all_gather(time.perf_counter() - started)[0])
        self._times.clear()
        return True
