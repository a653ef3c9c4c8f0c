"""Which rank owns which nodes: an order of the nodes, cut into one range for each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gtscale.errors import UserError
from gtscale.partition.clusters import find_clusters
from gtscale.partition.ordering import locality_order, metis_parts

METHODS = ("balanced", "equal", "locality", "metis", "clusters")
# A node's dense work (projections, feed-forward part, norms) costs as much as attention over this many edges.
NODE_WORK = 64
# The last layer gets a graph of its own when fewer than this share of edges enter the rows of the loss.
PRUNE_BELOW = 0.75


@dataclass(frozen=True, eq=False)
class Partition:
    """Rank `r` owns the nodes at positions `bounds[r]` to `bounds[r + 1]` of `order`, which may be none."""

    bounds: list[int]
    order: NDArray[np.int32] | None = None  # None stands for the order of the ids.
    whole_nodes: int | None = None  # the size of the graph, if `order` may list only some of its nodes

    @property
    def id_limit(self) -> int:
        """The number that all node ids are below."""
        return self.bounds[-1] if self.whole_nodes is None else self.whole_nodes

    @property
    def counts(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.bounds)]

    def nodes(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the ids of the nodes at positions `start` to `stop`."""
        return np.arange(start, stop) if self.order is None else self.order[start:stop].astype(np.int64)

    def positions(self) -> NDArray[np.int32]:
        """Return each node's position, by id. It is -1 for a node that no rank owns."""
        if self.order is None:
            return np.arange(self.bounds[-1], dtype=np.int32)
        positions = np.full(self.id_limit, -1, np.int32)
        positions[self.order] = np.arange(len(self.order), dtype=np.int32)
        return positions

    def same_as(self, other: "Partition") -> bool:
        """Tell whether both give every rank the same nodes in the same order."""
        count = self.bounds[-1]
        return self.bounds == other.bounds and np.array_equal(self.nodes(0, count), other.nodes(0, count))


def partition_nodes(
    offsets: NDArray[np.int64],
    sources: NDArray[np.int32],
    ranks: int,
    how: str | NDArray[np.integer] = "balanced",
    head_groups: int = 1,
) -> Partition:
    """Divide a graph in CSR form by target among `ranks`. `how` is one of `METHODS`, or a rank for each node."""
    nodes = len(offsets) - 1
    if not isinstance(how, str):
        return assigned(how, nodes, ranks)
    if how not in METHODS:
        raise UserError(f"The partition must be one of {', '.join(METHODS)} or a rank for each node, not {how!r}.")
    if how == "equal":
        return Partition(even_bounds(nodes, ranks).tolist())
    if how == "clusters":
        return balanced_partition(offsets, find_clusters(offsets, sources).order, [1.0] * ranks, head_groups)
    groups = ranks // head_groups
    if how != "metis" or groups == 1:
        order = None if how == "balanced" else locality_order(offsets, sources)
        return balanced_partition(offsets, order, [1.0] * ranks, head_groups)
    parts = metis_parts(offsets, sources, np.diff(offsets) + NODE_WORK, groups)
    order = locality_order(offsets, sources)
    order = order[np.argsort(parts[order], kind="stable")]
    group_bounds = np.concatenate([[0], np.cumsum(np.bincount(parts, minlength=groups))])
    return Partition(_within_groups(group_bounds, [1.0] * ranks), order)


def balanced_partition(
    offsets: NDArray[np.int64], order: NDArray[np.int32] | None, speeds: Sequence[float], head_groups: int = 1
) -> Partition:
    """Cut `order` so that each node group's work, its edges plus `NODE_WORK` a node, follows its ranks' speed.

    The ranks of a group share its edges by head, so within it only the nodes are divided.
    """
    work = np.diff(offsets) + NODE_WORK
    work = work if order is None else work[order]
    ends = np.cumsum(work)
    shares = np.cumsum([0, *speeds])[::head_groups] / sum(speeds)
    # A node goes to the range that holds most of its work.
    group_bounds = np.searchsorted(ends - work / 2, shares * (ends[-1] if len(ends) else 0))
    return Partition(_within_groups(group_bounds, speeds), order)


def rank_work(offsets: NDArray[np.int64], partition: Partition, head_groups: int = 1) -> NDArray[np.float64]:
    """Return each rank's work in edges: its heads' share of its group's edges, plus `NODE_WORK` a node."""
    ends = offsets if partition.order is None else np.concatenate([[0], np.diff(offsets)[partition.order].cumsum()])
    edges = np.diff(ends[partition.bounds[::head_groups]])
    return np.repeat(edges / head_groups, head_groups) + NODE_WORK * np.array(partition.counts)


def assigned(owners: NDArray[np.integer], nodes: int, ranks: int) -> Partition:
    """Return the partition that gives node `i` to rank `owners[i]`."""
    if owners.shape != (nodes,) or (nodes and owners.dtype.kind not in "iu"):
        raise UserError(f"The partition must give a whole number for each of the {nodes:,} nodes.")
    if len(wrong := np.flatnonzero((owners < 0) | (owners >= ranks))):
        node = wrong[0]
        raise UserError(
            f"The partition gives node {node} to rank {owners[node]}, but ranks run from 0 to {ranks - 1}. Correct it."
        )
    bounds = np.cumsum(np.bincount(owners.astype(np.int64), minlength=ranks))
    return Partition([0, *bounds.tolist()], np.argsort(owners, kind="stable").astype(np.int32))


def even_bounds(count: int, parts: int) -> NDArray[np.int64]:
    """Cut `range(count)` into ranges whose lengths differ by one at most, the longer ones first."""
    steps = np.arange(parts + 1)
    return steps * (count // parts) + np.minimum(steps, count % parts)


def _within_groups(group_bounds: NDArray[np.integer], speeds: Sequence[float]) -> list[int]:
    """Return the ranks' bounds, dividing each node group's range among its ranks in proportion to their speeds."""
    members = np.reshape(speeds, (len(group_bounds) - 1, -1))
    shares = members.cumsum(1) / members.sum(1, keepdims=True)
    ends = group_bounds[:-1, None] + np.round(shares * np.diff(group_bounds)[:, None])
    return [0, *ends.astype(np.int64).ravel().tolist()]
