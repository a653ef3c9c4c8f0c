"""Shards a typed graph that a script gives as PyG's `HeteroData`, or as a `Graph` for each relation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.kernels.graph import Graph
from gtscale.parallel.agreement import require_same
from gtscale.parallel.strategies import Request, choose_layout
from gtscale.parallel.typed.flat_shard import FlatShard, make_flat_shard
from gtscale.parallel.typed.graph import TypedGraph
from gtscale.runtime.collectives import Collectives


def is_typed(graph: object) -> bool:
    """Return whether `graph` is a dict of relations or PyG's `HeteroData`, without importing PyG."""
    return isinstance(graph, Mapping) or hasattr(type(graph), "edge_types")


def flatten(given: Any) -> tuple[TypedGraph, torch.device]:
    """Return a typed graph as one graph on the host, and the device that it was on."""
    graphs, counts = _of_graphs(given) if isinstance(given, Mapping) else _of_hetero_data(given)
    if not graphs:
        raise ValueError("a typed graph needs at least one relation")
    return TypedGraph.from_graphs(graphs, counts), next(iter(graphs.values())).device


def as_graph(graph: TypedGraph) -> Graph:
    """Return the edges of all relations as a plain graph, which shares their memory."""
    offsets, sources, ids = (None if x is None else torch.from_numpy(x) for x in graph.edges)
    assert offsets is not None and sources is not None
    return Graph(Csr(offsets, sources, ids, graph.node_bounds[-1]))


def flat_owners(graph: TypedGraph, owners: Any) -> str | Tensor:
    """Return the name of a method as it is, and a dict of each type's ranks as the rank of each node."""
    if isinstance(owners, str):
        return owners
    sizes = {name: len(nodes) for name, nodes in graph.ranges.items()}
    if not isinstance(owners, Mapping) or {name: len(ranks) for name, ranks in owners.items()} != sizes:
        raise ValueError(f"partition must name a method, or map each node type to a rank for each of its nodes {sizes}")
    return torch.cat([torch.as_tensor(owners[name]).cpu() for name, size in sizes.items() if size])


def shard_flat(graph: TypedGraph, request: Request, collectives: Collectives, device: torch.device) -> FlatShard:
    """Return this rank's shard, once the ranks agree on the flattened graph. Every rank must call it."""
    relations = str(graph.relations), np.bincount(graph.edge_relations)
    require_same(collectives, device, {"the node types": graph.ranges, "the relations": relations})
    layout, _, partition = choose_layout(as_graph(graph), graph.edges, request, collectives, device)
    return make_flat_shard(graph, partition, layout, collectives, device)


def _of_graphs(graphs: Mapping[Any, Any]) -> tuple[Mapping[Any, Graph], dict[str, int]]:
    counts: dict[str, int] = {}
    for relation, graph in graphs.items():
        if not isinstance(relation, tuple) or len(relation) != 3 or not isinstance(graph, Graph):
            raise ValueError(
                "a typed graph must map each (source type, name, target type) to a Graph, which knows how many nodes "
                "it has: use Graph.from_edge_index(edge_index, (sources, targets)), or pass the HeteroData"
            )
        counts.setdefault(relation[0], graph.csr.num_columns)
        counts.setdefault(relation[2], graph.num_nodes)
    return graphs, counts


def _of_hetero_data(data: Any) -> tuple[Mapping[Any, Graph], dict[str, int]]:
    counts = {name: data[name].num_nodes for name in data.node_types}
    for name in (end for relation in data.edge_types for end in relation[::2]):
        counts.setdefault(name, None)
    if unknown := [name for name, count in counts.items() if count is None]:
        raise ValueError(f"the number of {unknown[0]!r} nodes is not known: set data[{unknown[0]!r}].num_nodes")
    if missing := [relation for relation in data.edge_types if "edge_index" not in data[relation]]:
        raise ValueError(f"the relation {missing[0]} has no edge_index")
    return {r: Graph.from_edge_index(data[r].edge_index, (counts[r[0]], counts[r[2]])) for r in data.edge_types}, counts
