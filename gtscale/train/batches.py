"""Where the training loop gets each epoch's batches. It takes one optimiser step for each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from gtscale.train.rank_data import RankData


class Batch(NamedTuple):
    """What one step trains on."""

    data: RankData
    number: int  # It seeds the step's dropout masks, so no two steps of a run should share it.


# Puts a batch on the device. Every rank calls it, and its time counts as part of the step.
LoadBatch = Callable[[], Batch]


class BatchSource(Protocol):
    """Divides the training data into batches.

    The batches must be a function of the seed and the epoch, so that a checkpoint needs to hold nothing of the
    source. Every rank must get equally many.
    """

    is_static: bool  # whether every batch is the same tensors, which a CUDA graph needs

    def batches(self, data: RankData, epoch: int) -> Sequence[LoadBatch]:
        """Return the batches of `epoch`, given this rank's share of the whole graph."""


class WholeGraph:
    """The source of full-graph training: the whole graph, once an epoch."""

    is_static = True

    def batches(self, data: RankData, epoch: int) -> Sequence[LoadBatch]:
        return [partial(Batch, data, epoch)]
