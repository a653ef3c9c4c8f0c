"""Calls a model that takes `x_dict` and `edge_index_dict` on a flattened typed graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gtscale.kernels.graph import Graph
from gtscale.models.graph_types import TypeSizes, columns_of, relations_of
from gtscale.models.instantiate import takes_dicts
from gtscale.parallel.typed.flat_shard import FlatShard, whole_flat_shard
from gtscale.parallel.typed.graph import Relation, TypedGraph
from gtscale.parallel.typed.shard import TypedShard

_TYPED_LAYERS = {"HGTConv", "HeteroConv", "HANConv", "GraphModule"}  # The last is what `to_hetero` returns.


def reads_dicts(model: nn.Module) -> bool:
    """Return whether a model is written for a dict of features, and not for the flattened graph."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    return takes_dicts(model.forward) or not kinds.isdisjoint(_TYPED_LAYERS)


def as_dicts(x: Tensor, part: FlatShard, types: TypeSizes) -> tuple[dict[str, Tensor], TypedShard]:
    """Return each type's own columns of this rank's features, and the typed shard."""
    columns = columns_of(types)
    x_dict = {name: rows[:, columns[name]] for name, rows in part.split(x).items()}
    return x_dict, TypedShard(part, dict(zip(types["node_types"], types["counts"], strict=True)))


def as_flat_rows(outputs: Mapping[str, Tensor], counts: Mapping[str, int]) -> Tensor:
    """Return the outputs of some types as a row for each of the rank's nodes, with zeros for the other types."""
    like = next(iter(outputs.values()))
    return torch.cat(
        [outputs[name] if name in outputs else like.new_zeros(n, like.shape[1]) for name, n in counts.items()]
    )


def edge_index_of(graph: Any) -> Any:
    """Return the shard of a job of one rank as PyG's `edge_index`, or as its `edge_index_dict` if it is typed."""
    if isinstance(graph, TypedShard):
        return {relation: edge_index_of(part) for relation, part in graph.items()}
    csr = graph.block.local
    ends = torch.stack([csr.indices.long(), csr.rows_of(0, csr.num_edges)])
    return ends[:, csr.ids_of(0, csr.num_edges).argsort()]


def tiny_graph(types: TypeSizes) -> FlatShard:
    """Return a graph of these types with two nodes of each, and one edge in each relation."""
    graphs: dict[Relation, Graph] = {
        relation: Graph.from_edge_index(torch.tensor([[0], [1]]), 2) for relation in relations_of(types)
    }
    return whole_flat_shard(TypedGraph.from_graphs(graphs, dict.fromkeys(types["node_types"], 2)), torch.device("cpu"))
