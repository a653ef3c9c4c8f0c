"""The handling of the `x_dict` and the `edge_index_dict` that a typed layer is given."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.graph import Graph
from gtscale.nn.conv.base import shard_for
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard, whole_flat_shard
from gtscale.parallel.typed.graph import Relation, TypedGraph
from gtscale.parallel.typed.shard import TypedShard

TypedAdjacency = Mapping[Relation, Tensor | Graph] | TypedShard

# By the edges of its first relation: a flattened graph, and what it was made of.
_flattened: WeakKeyDictionary[Csr, tuple[object, FlatShard]] = WeakKeyDictionary()


def flat_shard_for(x_dict: Mapping[str, Tensor], graph: TypedAdjacency) -> FlatShard:
    """Return `graph` as one flattened shard, after checking it against the features."""
    if not isinstance(x_dict, Mapping) or not all(isinstance(x, Tensor) and x.dim() == 2 for x in x_dict.values()):
        raise ValueError("x_dict must map each node type to a [nodes, channels] tensor")
    refuse_tangents(*x_dict.values())
    if not isinstance(graph, Mapping) or not graph:
        raise ValueError("edge_index_dict must be a typed shard, or map at least one relation to its edges")
    if not isinstance(graph, TypedShard):
        return _flatten(graph, x_dict)
    counts = graph.flat.type_counts
    if x_dict.keys() != counts.keys():
        raise ValueError(f"x_dict has the node types {list(x_dict)}, but the graph has {list(counts)}")
    for name, x in x_dict.items():
        if len(x) != counts[name]:
            raise ValueError(
                f"x_dict[{name!r}] has {len(x)} rows, but the graph has {counts[name]} such nodes here: "
                f"pass x[part.nodes[{name!r}]]"
            )
    return graph.flat


@torch.compiler.disable
def _flatten(edges: Mapping[Relation, Tensor | Graph], x_dict: Mapping[str, Tensor]) -> FlatShard:
    """Return whole graphs as the shard of a job of one rank. It is built once, and again if any of them changes."""
    graphs, counts = {}, {name: len(x) for name, x in x_dict.items()}
    for (source, name, target), given in edges.items():
        if isinstance(given, Shard):
            raise ValueError("this layer takes the typed shard itself, and not a dict of its relations' shards")
        if source not in counts or target not in counts:
            raise ValueError(f"x_dict lacks a node type of the relation {source, name, target}")
        graphs[source, name, target] = Graph(shard_for(given, x_dict[source], x_dict[target], None).block.local)
    first = next(iter(graphs.values())).csr
    made_of = list(counts.items()), [(relation, ref(graph.csr)) for relation, graph in graphs.items()]
    if first not in _flattened or _flattened[first][0] != made_of:
        with torch.inference_mode(False), torch._C._DisableFuncTorch():  # The shard outlives the caller's modes.
            _flattened[first] = made_of, whole_flat_shard(TypedGraph.from_graphs(graphs, counts), first.offsets.device)
    return _flattened[first][1]
