"""The partition that a job's config asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gtscale.data.dataset import Dataset
from gtscale.data.partition import Partition, partition_nodes

if TYPE_CHECKING:
    from gtscale.config.schema import ParallelConfig


def partition_of(dataset: Dataset, parallel: ParallelConfig, ranks: int, head_groups: int) -> Partition:
    return partition_nodes(dataset.offsets, dataset.sources, ranks, parallel.partition, head_groups)
