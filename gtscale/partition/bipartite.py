"""Partitions of a graph whose sources and targets are two sets of nodes."""

import numpy as np
from numpy.typing import NDArray

from gtscale.partition.partition import METHODS, Partition, balanced_partition, even_bounds, partition_nodes

_BY_EDGES = tuple(method for method in METHODS if method not in ("balanced", "equal"))


def partition_ends(
    offsets: NDArray[np.int64],
    columns: NDArray[np.int32],
    num_sources: int,
    ranks: int,
    how: str | NDArray[np.integer],
    head_groups: int = 1,
    sources: Partition | None = None,
    targets: Partition | None = None,
) -> tuple[Partition, Partition]:
    """Return the partitions of the sources and of the targets of a graph in CSR form, keeping those that are given.

    A rank for each node in `how` divides the targets, or the sources if the targets are given. The methods that read
    the edges order the free side along its neighbours on the other one.
    """
    reads_edges = isinstance(how, str) and how in _BY_EDGES
    if targets is None and reads_edges:
        if sources is None:
            order = _joint_order(offsets, columns, num_sources, ranks, str(how), head_groups)
        else:
            order = _along_neighbours(_rows(offsets), sources.positions()[columns], len(offsets) - 1)
        targets = balanced_partition(offsets, order, [1.0] * ranks, head_groups)
    elif targets is None:
        targets, how = partition_nodes(offsets, columns, ranks, how, head_groups), "equal"
    if sources is None and reads_edges:
        order = _along_neighbours(columns, targets.positions()[_rows(offsets)], num_sources)
        sources = Partition(even_bounds(num_sources, ranks).tolist(), order)
    elif sources is None:  # An edge is its target's work, so the sources are divided as nodes without edges.
        sources = partition_nodes(np.zeros(num_sources + 1, np.int64), columns[:0], ranks, how, head_groups)
    return sources, targets


def _rows(offsets: NDArray[np.int64]) -> NDArray[np.int32]:
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))


def _along_neighbours(nodes: NDArray[np.int32], positions: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    """Order `count` nodes by the median position of their neighbours, given each edge's node and position.

    Nodes without edges are spread evenly among the others, so that they push no range off its neighbours.
    """
    degrees = np.bincount(nodes, minlength=count)
    linked, alone = np.flatnonzero(degrees), np.flatnonzero(degrees == 0)
    by_node = np.sort(nodes.astype(np.int64) << 32 | positions)
    medians = by_node[(degrees.cumsum() - (degrees + 1) // 2)[linked]] & 0xFFFFFFFF
    places = np.arange(len(alone)) * len(linked) // max(len(alone), 1)
    return np.insert(linked[np.argsort(medians, kind="stable")], places, alone).astype(np.int32)


def _joint_order(
    offsets: NDArray[np.int64], columns: NDArray[np.int32], num_sources: int, ranks: int, how: str, head_groups: int
) -> NDArray[np.int32]:
    """Return the targets in the order that `how` gives the undirected graph of the targets and then the sources."""
    num_targets, ends = len(offsets) - 1, np.bincount(columns, minlength=num_sources).cumsum()
    neighbours = np.concatenate([columns + num_targets, _rows(offsets)[np.argsort(columns, kind="stable")]])
    joint = partition_nodes(np.concatenate([offsets, offsets[-1] + ends]), neighbours, ranks, how, head_groups)
    order = joint.nodes(0, num_targets + num_sources)
    return order[order < num_targets].astype(np.int32)
