"""Shard sizes say what each rank would hold and exchange. A graph that is not on disk is taken to be random."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gtscale.agp.cost import edge_sample
from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.plan import Plan
from gtscale.agp.provenance import Provenance
from gtscale.agp.workload import Workload
from gtscale.data import Dataset
from gtscale.partition.stored import is_stored, load_partition

# Roughly what finding a partition takes, for each edge and node.
_PARTITION_SECONDS = {"locality": 5e-8, "metis": 6e-7, "clusters": 2e-8}
# Clusters take this much more for each edge of their sample, which holds up to `_SAMPLED_DEGREE` a node.
_SAMPLED_EDGE_SECONDS, _SAMPLED_DEGREE = 2e-7, 32
# What clusters are hoped to be before they are found: this many nodes, and this share of the edges between them.
_HOPED_NODES, _HOPED_CUT = 2048, 0.2


@dataclass(frozen=True, eq=False)
class ShardSizes:
    """The counts of one partition. The first two have an entry for each rank, and the next for each node group."""

    nodes: Floats  # that each rank owns
    loss_nodes: Floats  # those of them that the loss reads
    rows: Floats  # the nodes of the whole group
    local: Floats  # edges whose source is in the group
    remote: Floats  # edges whose source is in another group
    for_loss: Floats  # the share of its edges that enter those nodes
    halo: Floats  # [reader, owner]: the rows that one group reads from another
    reuse: Floats  # see `edge_sample.reuse`
    provenance: Provenance
    copies: Floats | None = None  # each rank's source copies under hgt, which `halo` then counts in place of rows
    labelled_share: float = 1.0  # of each rank's nodes, that sehgnn computes

    @property
    def source_rows(self) -> Floats:
        """The rows of each node group that others may read."""
        return _source_rows(self.rows, self.copies)

    @property
    def head_groups(self) -> int:
        return len(self.nodes) // len(self.rows)

    def of_ranks(self, by_group: Floats) -> Floats:
        """Repeat each node group's entry for each of its ranks."""
        return np.repeat(by_group, self.head_groups, axis=-1)

    def with_communities(self) -> "ShardSizes":
        """Return the shards that an order by clusters would give, if the graph had clear communities."""
        reuse = np.minimum(self.reuse, np.where(edge_sample.DISTANCES < _HOPED_NODES, 1, _HOPED_CUT))
        edges = self.local + self.remote
        remote = np.minimum(self.remote, _HOPED_CUT * edges)
        halo = self.halo * (remote / np.maximum(self.remote, 1))[:, None]
        return replace(self, local=edges - remote, remote=remote, halo=halo, reuse=reuse)


class ShardCounter:
    """Counts the shards of one graph under any plan, and remembers each partition's counts."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._found: dict[tuple[object, ...], ShardSizes] = {}

    def shards(self, plan: Plan) -> ShardSizes:
        key = plan.parallel.partition, plan.parallel.assignment, plan.ranks, plan.head_groups
        if key not in self._found:
            is_even = self._workload.dataset is None or self._workload.precomputes
            self._found[key] = random_shards(self._workload, plan) if is_even else self._count(plan)
        return self._found[key]

    @property
    def _dataset(self) -> Dataset:
        assert self._workload.dataset is not None
        return self._workload.dataset

    def seconds_to_find(self, plan: Plan) -> float:
        """Estimate the seconds to find the plan's partition, which are 0 if the store has kept it."""
        dataset, method = self._dataset, plan.parallel.partition
        if is_stored(dataset, method, plan.ranks, plan.head_groups):
            return 0.0
        seconds = _PARTITION_SECONDS[method] * (dataset.num_edges + dataset.num_nodes)
        if method == "clusters":
            seconds += _SAMPLED_EDGE_SECONDS * min(dataset.num_edges, _SAMPLED_DEGREE * dataset.num_nodes)
        return seconds

    @cached_property
    def _sample(self) -> edge_sample.EdgeSample:
        return edge_sample.sample_edges(self._dataset, by_relation=self._workload.has_typed_layer)

    @cached_property
    def _copies(self) -> NDArray[np.int16]:
        return edge_sample.count_copies(self._dataset)

    @cached_property
    def _reuse_by_id(self) -> Floats:
        return edge_sample.reuse(self._dataset, None)

    def _count(self, plan: Plan) -> ShardSizes:
        dataset = self._dataset
        partition = load_partition(dataset, plan.partitioning, plan.ranks, plan.head_groups)
        order, group_bounds = partition.order, partition.bounds[:: plan.head_groups]

        def sums(of_nodes: NDArray[Any], bounds: Sequence[int]) -> Floats:
            parts = np.split(of_nodes if order is None else of_nodes[order], bounds[1:-1])
            return np.array([part.sum() for part in parts], float)

        nodes, rows, degrees = np.array(partition.counts, float), np.diff(group_bounds), np.diff(dataset.offsets)
        in_loss = self._workload.loss_nodes
        loss_nodes = sums(in_loss, partition.bounds)
        copies = sums(self._copies, partition.bounds) if self._workload.has_typed_layer else None
        edges = sums(degrees, group_bounds)
        for_loss = sums(degrees * in_loss, group_bounds) / np.maximum(edges, 1)
        remote, halo, provenance = np.zeros(1), np.zeros((1, 1)), Provenance.MEASURED
        if plan.node_groups > 1:
            remote, halo = self._sample.crossings(rows, order, edges)
            halo = np.minimum(halo, _source_rows(rows.astype(float), copies))
            provenance = Provenance.MEASURED if self._sample.share == 1 else Provenance.INTERPOLATED
        return ShardSizes(
            nodes=nodes,
            loss_nodes=loss_nodes,
            rows=rows.astype(float),
            local=edges - remote,
            remote=remote,
            for_loss=for_loss,
            halo=halo,
            reuse=self._reuse_by_id if order is None else edge_sample.reuse(dataset, order),
            provenance=provenance,
            copies=copies,
        )


def random_shards(workload: Workload, plan: Plan) -> ShardSizes:
    """Return equal shards of a graph without locality or hubs. Real graphs have smaller halos."""
    groups, total = plan.node_groups, workload.size.nodes
    rows, edges = np.full(groups, total / groups), np.full(groups, workload.size.edges / groups)
    nodes, local = np.full(plan.ranks, total / plan.ranks), edges / groups
    is_exact = workload.precomputes and workload.dataset is not None  # Each type is then divided evenly.
    return ShardSizes(
        nodes=nodes,
        loss_nodes=nodes * workload.train_share,
        rows=rows,
        local=local,
        remote=edges - local,
        for_loss=np.full(groups, workload.train_share),
        halo=(1 - np.eye(groups)) * rows * -np.expm1(-edges / total),
        reuse=edge_sample.UNIFORM,
        provenance=Provenance.MEASURED if is_exact else Provenance.ESTIMATED,
        labelled_share=workload.labelled_share,
    )


def _source_rows(rows: Floats, copies: Floats | None) -> Floats:
    """Return each node group's rows, or under hgt the sum of its ranks' source copies."""
    return rows if copies is None else copies.reshape(len(rows), -1).sum(1)
