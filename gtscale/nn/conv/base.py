"""The base class of the graph convolutions, and the handling of the arguments that they share."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.graph import Graph
from gtscale.parallel.shard import Shard, as_shard

Adjacency = Tensor | Graph | Shard
Features = Tensor | tuple[Tensor, Tensor]  # A pair is the (sources, targets) of a bipartite graph.
Kernel = Literal["fused", "unfused"]

_graphs = WeakIdKeyDictionary()


class Conv(nn.Module):
    """The base class of a graph convolution.

    A subclass reads its neighbours only through `gtscale.ops`, so it runs under every strategy. To stand in for PyG's
    layer of the same name, it takes that layer's arguments, keeps them as attributes, and gives its weights the same
    names. Arguments that PyG's layer lacks are keyword-only.

    Attributes:
        aggregations: The values of PyG's `aggr` that the layer computes. `convert` refuses the others.
    """

    aggregations: tuple[str, ...] = ("add", "sum")

    def reset_parameters(self) -> None:
        """Initialise the child modules again, and set the layer's own bias to zero if it has one."""
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()
        if (bias := self._parameters.get("bias")) is not None:
            nn.init.zeros_(bias)


def unpack_inputs(x: Features, graph: Adjacency) -> tuple[Tensor, Tensor, Shard]:
    """Check a layer's inputs, and return the sources' features, the targets' features and the graph as a shard."""
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    if not isinstance(targets, Tensor) or sources.dim() != 2 or targets.dim() != 2:
        raise ValueError("x must be a [nodes, channels] tensor, or a pair of them for sources and targets")
    refuse_tangents(sources, targets)
    part = as_shard(_graph_of(graph, (len(sources), len(targets))) if isinstance(graph, Tensor) else graph)
    if (len(sources), len(targets)) != (part.num_sources, part.num_nodes):
        hint = "" if part.partition is None else ": pass x[part.nodes]"
        raise ValueError(f"x has {len(targets)} rows, but the graph has {part.num_nodes} nodes here{hint}")
    return sources, targets, part


@torch.compiler.disable
def _graph_of(edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    """Return the graph of `edge_index`, which is built once, and again if the tensor is changed in place."""
    if edge_index.is_inference():  # It has no version counter.
        return Graph.from_edge_index(edge_index, sizes)
    with torch.inference_mode(False), torch._C._DisableFuncTorch():  # The graph outlives the caller's modes.
        stamp = edge_index._version, sizes
        graph, known, ids = _graphs.get(edge_index, (None, None, None))
        if graph is None or known != stamp or (ids is not None and not torch.equal(ids, edge_index)):
            graph = Graph.from_edge_index(edge_index, sizes)
            # The version misses writes through NumPy or `.data`. Comparing ids on a GPU would make every call wait.
            _graphs[edge_index] = graph, stamp, edge_index.as_subclass(Tensor).clone() if edge_index.is_cpu else None
    return graph


def pair(channels: int | tuple[int, int]) -> tuple[int, int]:
    """Return the channels of the sources and of the targets."""
    return (channels, channels) if isinstance(channels, int) else channels


def check_kernel(kernel: Kernel) -> Kernel:
    if kernel not in ("fused", "unfused"):
        raise ValueError(f"kernel must be 'fused' or 'unfused', not {kernel!r}")
    return kernel
