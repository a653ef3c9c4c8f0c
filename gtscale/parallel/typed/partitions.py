"""Partitions of a flattened typed graph, in which each rank's rows of one type lie together."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from gtscale.partition.partition import Partition, even_bounds


def grouped_by_type(partition: Partition, node_bounds: list[int]) -> Partition:
    """Sort each rank's nodes by their type. The owners stay, and so does the order within a type."""
    if partition.order is None:
        return partition
    order = np.array(partition.order)
    for start, stop in pairwise(partition.bounds):
        nodes = order[start:stop]
        nodes[:] = nodes[np.searchsorted(node_bounds, nodes, "right").argsort(kind="stable")]
    return replace(partition, order=order)


def of_one_type(partition: Partition, nodes: range) -> Partition:
    """Return the partition of one type's `nodes`, which it numbers from 0."""
    if partition.order is None:
        return Partition((np.clip(partition.bounds, nodes.start, nodes.stop) - nodes.start).tolist())
    positions = np.flatnonzero((partition.order >= nodes.start) & (partition.order < nodes.stop))
    order = partition.order[positions] - np.int32(nodes.start)
    return Partition(np.searchsorted(positions, partition.bounds).tolist(), order, len(nodes))


def even_in_each_type(node_bounds: list[int], ranks: int) -> Partition:
    """Give every rank an equal share of each type."""
    if ranks == 1:
        return Partition([0, node_bounds[-1]])
    cuts = np.array([start + even_bounds(stop - start, ranks) for start, stop in pairwise(node_bounds)])
    pieces = [np.arange(*ends[rank : rank + 2], dtype=np.int32) for rank in range(ranks) for ends in cuts]
    return Partition((cuts - cuts[:, :1]).sum(0).tolist(), np.concatenate(pieces))
