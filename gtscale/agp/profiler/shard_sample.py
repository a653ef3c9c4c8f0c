"""A sample of a shard keeps a share of its rows with all their edges, and folds the sources onto as few nodes.

So it has the degrees, the hubs and the locality of the shard, and the same share of edges from other node groups.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gtscale.agp.cost.edge_sample import sources_of
from gtscale.agp.cost.shard_sizes import ShardSizes
from gtscale.agp.plan import Plan
from gtscale.agp.trace.lone_rank import Sample
from gtscale.agp.workload import Workload
from gtscale.data import Dataset
from gtscale.parallel.cut import HostGraph
from gtscale.partition.partition import even_bounds
from gtscale.partition.stored import load_partition

_EDGES_OF_A_ROW = 30  # About this many edges take as long as the work on one row.


class ShardSample(NamedTuple):
    """A sample as the first node group of a smaller job, in which one further group stands for all the others."""

    sample: Sample
    plan: Plan
    shards: ShardSizes


class _Rows(NamedTuple):
    degrees: NDArray[np.int64]
    sources: NDArray[np.integer]  # The sample's own rows come first, and then the others.
    in_loss: NDArray[np.bool_]


def sample_shard(workload: Workload, plan: Plan, shards: ShardSizes, share: float) -> ShardSample:
    """Sample the busiest node group, or make up a random one of its size if the graph is not at hand."""
    group, groups = int(np.argmax(shards.local + shards.remote + _EDGES_OF_A_ROW * shards.rows)), plan.head_groups
    is_split, outside = plan.node_groups > 1, shards.rows.sum() - shards.rows[group]
    rows = min(max(round(share * shards.rows[group]), 2 * groups), int(np.ceil(shards.rows[group])))
    others = max(round(share * outside), groups) if is_split else 0
    if workload.dataset is None or workload.precomputes:
        degrees, sources, in_loss = _random_rows(workload, rows, others)
    else:
        degrees, sources, in_loss = _real_rows(workload, workload.dataset, plan, group, rows, others)
    in_loss[0] = True

    is_remote, edges = sources >= rows, len(sources)
    fetched = np.count_nonzero(np.bincount(sources[is_remote]))
    requested = min(round(share * shards.halo[:, group].sum()), rows)
    offsets = np.pad(degrees.cumsum(), (1, others), "edge")
    offsets[0] = 0
    bounds = np.append(even_bounds(rows, groups), rows + even_bounds(others, groups)[1:] if is_split else [])
    sample = Sample(HostGraph(offsets, sources.astype(np.int32)), bounds.astype(int).tolist(), in_loss, requested)

    count, nodes = 1 + is_split, np.diff(bounds).astype(float)
    sizes = replace(
        shards,
        nodes=nodes,
        loss_nodes=nodes * in_loss[: sample.bounds[1]].mean(),
        rows=np.array([rows, others], float)[:count],
        local=np.array([edges - is_remote.sum(), 0.0])[:count],
        remote=np.array([is_remote.sum(), 0.0])[:count],
        for_loss=np.full(count, degrees[in_loss].sum() / max(edges, 1)),
        halo=np.array([[0.0, fetched], [requested, 0]])[:count, :count],
        copies=np.diff(np.searchsorted(np.unique(sources), bounds)).astype(float) if workload.has_typed_layer else None,
        labelled_share=1.0,
    )
    return ShardSample(sample, Plan(count * groups, plan.parallel), sizes)


def _random_rows(workload: Workload, rows: int, others: int) -> _Rows:
    random = np.random.default_rng(0)
    degrees = random.poisson(workload.size.edges / workload.size.nodes, rows)
    sources = random.integers(rows + others, size=degrees.sum(), dtype=np.int32)
    return _Rows(degrees, sources, random.random(rows) < workload.train_share)


def _real_rows(workload: Workload, dataset: Dataset, plan: Plan, group: int, rows: int, others: int) -> _Rows:
    partition = load_partition(dataset, plan.partitioning, plan.ranks, plan.head_groups)
    start, stop = partition.bounds[:: plan.head_groups][group : group + 2]
    first = (start + stop - rows) // 2
    nodes = partition.nodes(first, first + rows)
    sources = sources_of(dataset, nodes)
    if partition.order is not None:
        sources = partition.positions()[sources]
    outside = rows + (sources - stop) % dataset.num_nodes % max(others, 1)
    folded = np.where((sources >= start) & (sources < stop), (sources - first) % rows, outside)
    return _Rows(dataset.offsets[nodes + 1] - dataset.offsets[nodes], folded, workload.loss_nodes[nodes])
