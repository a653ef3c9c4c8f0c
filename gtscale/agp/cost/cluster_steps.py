"""This model prices `train.clusters`. A step is a whole-graph step on a smaller graph, which must first be cut out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gtscale.agp.cost.memory import peak_memory
from gtscale.agp.cost.shard_sizes import ShardCounter, ShardSizes
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates, Scale
from gtscale.agp.plan import Plan, StepTime
from gtscale.agp.provenance import Provenance, Quantity
from gtscale.agp.workload import Workload
from gtscale.partition.groups import draw_groups, edge_shares, edges_inside
from gtscale.partition.partition import Partition
from gtscale.partition.stored import is_stored, load_clusters

# What a host takes to prepare a step. No profile times this, so these are rounded from six groups on an AMD EPYC.
_FIXED_SECONDS = 5e-3
_NODE_SECONDS = 8e-9  # for each node of the whole graph
_READ_SECONDS = 2e-8  # for each edge into the group, which every rank reads
_CUT_SECONDS = {"cpu": 1.1e-7, "cuda": 4e-8}  # for each of the rank's edges, which a CPU must also transpose
_FEATURE_SECONDS = 1e-9  # for each value of the rank's features


class _Group(NamedTuple):
    """The graph of one step."""

    workload: Workload
    counter: ShardCounter

    def shards(self, plan: Plan) -> ShardSizes:
        return self.counter.shards(plan.changed(partition="balanced", assignment=None))


class ClusterSteps:
    """The steps of a job under `train.clusters`, from two groups of its first epoch: a typical one, and the largest.

    Attributes:
        kept: The share of its nodes' edges that a step keeps. It is None if the clusters are not known, and a step is
            then taken to keep all.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload, self.kept = workload, None
        dataset, train = workload.dataset, workload.config.train
        count = train.steps_in_an_epoch
        if dataset is None or not is_stored(dataset, "clusters", 1, 1):
            size = replace(workload.size, nodes=-(-workload.size.nodes // count), edges=workload.size.edges // count)
            self._typical = self._largest = _group_of(replace(workload, size=size, dataset=None))
            return
        groups = draw_groups(load_clusters(dataset), count, train.seed, 1)
        shares = edge_shares(dataset.offsets, dataset.sources, groups)
        self.kept = float(shares.sum())
        self._typical = _group_of(_induced(workload, groups[np.abs(shares - shares.mean()).argmin()]))
        self._largest = _group_of(_induced(workload, groups[shares.argmax()]))

    def time(self, rates: Rates, plan: Plan, scale: Scale) -> StepTime:
        """Predict a typical step. Cutting it out counts as dense work, as it does in a run's records."""
        whole, shards = self._workload, self._typical.shards(plan)
        time = step_time(self._typical.workload, rates, plan, shards, scale)
        edges = (shards.local + shards.remote).max()
        values = shards.nodes.max() * (whole.feature_entries or whole.size.features) + edges * whole.edge_features
        reading = _READ_SECONDS * whole.size.edges / whole.config.train.steps_in_an_epoch
        cutting = _CUT_SECONDS[rates.cluster.hardware.device] * edges + _FEATURE_SECONDS * values
        preparing = _FIXED_SECONDS + _NODE_SECONDS * whole.size.nodes + reading + cutting
        return replace(time, dense=Quantity(time.dense.value + preparing, Provenance.ESTIMATED))

    def memory(self, plan: Plan, whole_shards: ShardSizes, device: str) -> dict[str, float]:
        """Return the peak of the largest step, or that of the work on the whole graph, whose shard stays throughout."""
        whole_epochs = self._workload.config.train.whole_graph_epochs
        on_whole = peak_memory(self._workload, plan, whole_shards, device, trains=whole_epochs > 0)
        in_a_step = peak_memory(self._largest.workload, plan, self._largest.shards(plan), device)
        in_a_step |= {name: in_a_step[name] + on_whole[name] for name in ("graph", "features")}
        in_a_step["weights"] = on_whole["weights"]  # A node embedding has a row for every node.
        return max(in_a_step, on_whole, key=lambda parts: sum(parts.values()))


def memory_model(workload: Workload) -> Callable[[Plan, ShardSizes, str], dict[str, float]]:
    """Return what predicts the job's peak from a plan, the whole graph's shards and the kind of device."""
    return ClusterSteps(workload).memory if workload.config.train.cluster_epochs else partial(peak_memory, workload)


def _group_of(workload: Workload) -> _Group:
    return _Group(workload, ShardCounter(workload))


def _induced(workload: Workload, nodes: NDArray[np.int32]) -> Workload:
    """Return the job on the subgraph of `nodes`, which it numbers in their order. Only what is counted is cut."""
    dataset = workload.dataset
    assert dataset is not None
    degrees, entries = edges_inside(dataset.offsets, dataset.sources, nodes)
    positions = Partition([0, len(nodes)], nodes, dataset.num_nodes).positions()
    subgraph = replace(
        dataset,
        offsets=np.concatenate([[0], degrees.cumsum()]),
        sources=positions[dataset.sources[entries]],
        train=dataset.train[nodes],
        types=dataset.types and replace(dataset.types, edge_relations=dataset.types.edge_relations[entries]),
    )
    return replace(workload, size=replace(workload.size, nodes=len(nodes), edges=len(entries)), dataset=subgraph)
