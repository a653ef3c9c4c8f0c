"""The base class of the graph convolutions, and the handling of the arguments that they share."""

from typing import Literal, TypeVar, cast, get_args

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.graph import Graph
from gtscale.parallel.reverse import reverse
from gtscale.parallel.samples import count_samples, per_sample
from gtscale.parallel.shard import Shard, as_shard

Adjacency = Tensor | Graph | Shard  # A tensor is an edge_index, or a sparse matrix with a row for each target.
Features = Tensor | tuple[Tensor, Tensor | None]  # A pair is the (sources, targets) of a bipartite graph.
Size = tuple[int | None, int | None] | None  # how many sources and targets there are
Attention = tuple[Tensor, Tensor]  # an edge_index, and the [edges, heads] weights of its edges
Flow = Literal["source_to_target", "target_to_source"]
Kernel = Literal["fused", "unfused"]

EdgeTensor = TypeVar("EdgeTensor", bound=Tensor | None)

_graphs = WeakIdKeyDictionary()


class Conv(nn.Module):
    """The base class of a graph convolution.

    A subclass reads its neighbours only through `gtscale.ops`, so it runs under every strategy. To stand in for PyG's
    layer of the same name, it takes that layer's arguments, keeps them as attributes, and gives its weights the same
    names. Arguments that PyG's layer lacks are keyword-only.

    Attributes:
        aggregations: The values of PyG's `aggr` that the layer computes. `convert` runs the others in chunks.
        flow: Which way messages travel along an edge. A layer that takes this argument calls `along_flow`.
    """

    aggregations: tuple[str, ...] = ("add", "sum")
    flow: Flow = "source_to_target"

    def reset_parameters(self) -> None:
        """Initialise the child modules again, and set the layer's own bias to zero if it has one."""
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()
        if (bias := self._parameters.get("bias")) is not None:
            nn.init.zeros_(bias)


def unpack_inputs(x: Features, graph: Adjacency) -> tuple[Tensor, Tensor, Shard]:
    """Check a layer's inputs, and return the sources' features, the targets' features and the graph as a shard.

    If the features of either end begin with an axis of samples, those that are returned both do.
    """
    sources, targets, part = unpack_bipartite(x, graph)
    if targets is None:
        raise ValueError("this layer needs the targets' features, so x cannot be (sources, None)")
    return sources, targets, part


def unpack_bipartite(x: Features, graph: Adjacency, size: Size = None) -> tuple[Tensor, Tensor | None, Shard]:
    """Do what `unpack_inputs` does, for a layer that also takes `size`, and targets without features."""
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    given = [sources] if targets is None else [sources, targets]
    if not all(isinstance(rows, Tensor) and rows.dim() in (2, 3) for rows in given):
        raise ValueError(
            "x must be a [nodes, channels] or [samples, nodes, channels] tensor, or a pair for sources and targets"
        )
    refuse_tangents(*given)
    if isinstance(x, Tensor) and isinstance(graph, Shard) and graph.is_bipartite:
        raise ValueError(
            "a bipartite shard needs a layer that takes the pair (x_source[part.source_nodes], x_target[part.nodes])"
        )
    if (samples := count_samples(sources=(sources, 2), targets=(targets, 2))) is None:
        return sources, targets, shard_for(graph, sources, targets, size)
    sources, targets = per_sample(sources, samples, 2), None if targets is None else per_sample(targets, samples, 2)
    part = shard_for(graph, sources.transpose(0, 1), None if targets is None else targets.transpose(0, 1), size)
    return sources, targets, part


def shard_for(graph: Adjacency, sources: Tensor, targets: Tensor | None, size: Size) -> Shard:
    """Return `graph` as a shard, after checking it against the features and `size`."""
    size = size or (None, None)
    num_targets = size[1] if targets is None else len(targets)
    if isinstance(graph, Tensor):
        sizes = len(sources), len(sources) if num_targets is None else num_targets
        graph = _graph_of(graph, sizes if graph.layout == torch.strided else (graph.shape[1], graph.shape[0]))
    part = as_shard(cast("Graph | Shard", graph))
    source_ids = "source_nodes" if part.is_bipartite else "nodes"
    for rows, nodes, ids in ((targets, part.num_nodes, "nodes"), (sources, part.num_sources, source_ids)):
        if rows is not None and len(rows) != nodes:
            hint = "" if part.partition is None else f": pass x[part.{ids}]"
            raise ValueError(f"x has {len(rows)} rows, but the graph has {nodes} nodes here{hint}")
    if size[0] not in (None, part.num_sources) or size[1] not in (None, part.num_nodes):
        raise ValueError(f"size is {size}, but there are {part.num_sources} sources and {part.num_nodes} targets here")
    return part


def values_of(graph: Adjacency) -> Tensor | None:
    """Return the entries of a sparse matrix as an edge tensor, and None for any other graph."""
    is_sparse = isinstance(graph, Tensor) and graph.layout != torch.strided
    return _entries(cast(Tensor, graph)).values() if is_sparse else None


def along_flow(flow: Flow, part: Shard, edge_tensor: EdgeTensor) -> tuple[Shard, EdgeTensor]:
    """Return the shard whose edges point the way that messages flow, and the edge tensor for it."""
    if flow == "source_to_target":
        return part, edge_tensor
    return cast(tuple[Shard, EdgeTensor], reverse(part, edge_tensor))


def edges_as_given(flow: Flow, edge_index: Tensor, weights: Tensor) -> Attention:
    """Return attention weights with their edges in the caller's direction, which `along_flow` may have reversed."""
    return edge_index if flow == "source_to_target" else edge_index.flip(0), weights


def edge_features(graph: Adjacency, edge_attr: Tensor | None) -> Tensor | None:
    """Return `edge_attr`, or else the entries of a sparse matrix if they are vectors."""
    entries = values_of(graph) if edge_attr is None else None
    return entries if entries is not None and entries.dim() > 1 else edge_attr


def check_flow(flow: Flow) -> Flow:
    if flow not in get_args(Flow):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not {flow!r}")
    return flow


def check_reversible(flow: Flow, x: Features, graph: Adjacency) -> None:
    """Refuse the inputs with which PyG's layers cannot reverse their flow, or mix up the two ends if they do."""
    if flow != "source_to_target" and (values_of(graph) is not None or not (isinstance(x, Tensor) or x[0] is x[1])):
        raise ValueError(f"flow={flow!r} takes no sparse matrix and no bipartite graph: reverse the edges instead")


def _entries(matrix: Tensor) -> Tensor:
    return matrix.to_sparse_coo().coalesce()


@torch.compiler.disable
def _graph_of(edges: Tensor, sizes: tuple[int, int]) -> Graph:
    """Return the graph of an edge_index or a matrix. It is built once, and again if the tensor is changed in place."""
    edge_index = edges if edges.layout == torch.strided else _entries(edges.detach()).indices().flip(0)
    if edges.is_inference():  # It has no version counter.
        return Graph.from_edge_index(edge_index, sizes)
    with torch.inference_mode(False), torch._C._DisableFuncTorch():  # The graph outlives the caller's modes.
        stamp = edges._version, sizes
        graph, known, ids = _graphs.get(edges, (None, None, None))
        if graph is None or known != stamp or (ids is not None and not torch.equal(ids, edge_index)):
            graph = Graph.from_edge_index(edge_index, sizes)
            # The version misses writes through NumPy or `.data`. Comparing ids on a GPU would make every call wait.
            _graphs[edges] = graph, stamp, edge_index.as_subclass(Tensor).clone() if edge_index.is_cpu else None
    return graph


def pair(channels: int | tuple[int, int]) -> tuple[int, int]:
    """Return the channels of the sources and of the targets."""
    return (channels, channels) if isinstance(channels, int) else channels


def check_kernel(kernel: Kernel) -> Kernel:
    if kernel not in ("fused", "unfused"):
        raise ValueError(f"kernel must be 'fused' or 'unfused', not {kernel!r}")
    return kernel
