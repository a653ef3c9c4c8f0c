"""What a lone rank gives the built-in typed models in place of the job's typed graph.

A step of `hgt` is linear in the nodes, the edges and the source copies, whichever types they have. So the stand-in has
as many types and relations as the job's graph, which gives the same weights, but keeps all nodes in its first type and
all edges in its first two relations.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gtscale.agp.trace.schema import Untraceable
from gtscale.agp.workload import Workload
from gtscale.models.graph_types import TypeSizes, one_type, relations_of, type_sizes_of
from gtscale.models.metapaths import MetapathFeatures, list_metapaths
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.shard import Shard, fields_of
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.parallel.typed.graph import TypedGraph
from gtscale.partition.partition import Partition


def stand_in_types(workload: Workload) -> TypeSizes | None:
    """Return the types for which to build the job's model, or None if it reads a plain graph."""
    dataset = workload.dataset
    if not workload.built_in and dataset is not None and dataset.types is not None:
        raise Untraceable(
            "On a typed graph, the planner prices only the built-in models. For a rough figure, plan with "
            "model.conv=hgt in place of model.class."
        )
    if not workload.has_typed_layer:
        return None
    types = one_type(workload.size.features, workload.size.nodes) if dataset is None else type_sizes_of(dataset)
    if workload.precomputes:  # Its steps read no edges, and its weights follow the real metapaths.
        return types
    names = types["node_types"]
    ends = [names[0] if place < 2 else names[-1] for place in range(len(types["relations"]))]
    return types | {"relations": [[end, str(place), end] for place, end in enumerate(ends)]}


def stand_in_graph(edges: HostGraph, types: TypeSizes) -> TypedGraph:
    """Give all nodes the first type. The edges from odd nodes have the second relation, if there is one."""
    names, relations = types["node_types"], relations_of(types)
    bounds = [0, *[len(edges.offsets) - 1] * len(names)]
    return TypedGraph(edges, names, bounds, relations, (edges.sources % min(len(relations), 2)).astype(np.uint8))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoneFlatShard(FlatShard):
    """A typed shard that passes each shard that it derives through `with_readers`, since no peer asks it for rows."""

    with_readers: Callable[[Shard], Shard]

    @classmethod
    def of(cls, part: FlatShard, with_readers: Callable[[Shard], Shard]) -> "LoneFlatShard":
        return cls(**fields_of(part, FlatShard), with_readers=with_readers)

    def _shard(self, edges: HostGraph, targets: Partition, sources: Partition | None) -> Shard:
        return self.with_readers(super()._shard(edges, targets, sources))


def metapath_widths(workload: Workload, outputs: int) -> list[int]:
    """Return the width of each of SeHGNN's inputs."""
    types, model = stand_in_types(workload), workload.config.model
    assert types is not None
    return [path.width for path in list_metapaths(types, outputs, model.feature_hops, model.label_hops)]


def made_up_metapaths(widths: list[int], nodes: int, random: Callable[[int, int], Tensor]) -> MetapathFeatures:
    """Return SeHGNN's inputs for a rank whose first `nodes` are of the labelled type."""
    return MetapathFeatures(slice(0, nodes), [random(nodes, width) for width in widths])
