"""What the layers share: their view of the graph argument, and their linear maps."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gtscale.kernels.graph import Graph
from gtscale.parallel.shard import Shard, as_shard

Adjacency = Tensor | Graph | Shard
Features = Tensor | tuple[Tensor, Tensor]  # a pair is (sources, targets) of a bipartite graph
Kernel = Literal["fused", "unfused"]

_graphs = WeakIdKeyDictionary()


def resolve(x: Features, graph: Adjacency) -> tuple[Tensor, Tensor, Shard]:
    """The sources' features, the targets', and the graph as a shard."""
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    if not isinstance(targets, Tensor) or sources.dim() != 2 or targets.dim() != 2:
        raise ValueError("x must be a [nodes, channels] tensor, or a pair of them for sources and targets")
    part = as_shard(_graph_of(graph, (len(sources), len(targets))) if isinstance(graph, Tensor) else graph)
    if (len(sources), len(targets)) != (part.num_sources, part.num_nodes):
        hint = "" if part.partition is None else ": pass x[part.nodes]"
        raise ValueError(f"x has {len(targets)} rows, but the graph has {part.num_nodes} nodes here{hint}")
    return sources, targets, part


@torch.compiler.disable
def _graph_of(edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    """Built once for each `edge_index` tensor, and again if that is changed in place."""
    if edge_index.is_inference():  # It has no version counter.
        return Graph.from_edge_index(edge_index, sizes)
    stamp = edge_index._version, sizes
    if _graphs.get(edge_index, (None,))[0] != stamp:
        with torch.inference_mode(False):
            _graphs[edge_index] = stamp, Graph.from_edge_index(edge_index, sizes)
    return _graphs[edge_index][1]


def pair(channels: int | tuple[int, int]) -> tuple[int, int]:
    return (channels, channels) if isinstance(channels, int) else channels


def check_rate(name: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {rate}")
    return float(rate)


def check_kernel(kernel: Kernel) -> Kernel:
    if kernel not in ("fused", "unfused"):
        raise ValueError(f"kernel must be 'fused' or 'unfused', not {kernel!r}")
    return kernel


class _Lazy(nn.LazyLinear):
    def initialize_parameters(self, input: Tensor) -> None:
        if nn.parameter.is_lazy(self.weight) and self.bias is not None and not nn.parameter.is_lazy(self.bias):
            self.bias = nn.UninitializedParameter()  # PyG's state_dict sizes the bias of an unused map.
        super().initialize_parameters(input)


class _Glorot(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)


class _LazyGlorot(nn.LazyLinear, _Glorot):
    cls_to_become = _Glorot


def linear(in_channels: int, out_channels: int, bias: bool = True) -> nn.Linear:
    """As in PyG, `in_channels=-1` takes the size from the first input."""
    return _Lazy(out_channels, bias) if in_channels < 0 else nn.Linear(in_channels, out_channels, bias)


def glorot_linear(in_channels: int, out_channels: int) -> nn.Linear:
    return _LazyGlorot(out_channels, False) if in_channels < 0 else _Glorot(in_channels, out_channels, False)


def weight_of(layer: nn.Linear, x: Tensor) -> Tensor:
    """The weight of a layer that is never called on `x` itself, sized by `x` if it is lazy."""
    if isinstance(layer, nn.LazyLinear):  # It changes its class at its first call.
        layer(x[:0])
    return layer.weight


def reset_children(module: nn.Module) -> None:
    for child in module.children():
        if reset := getattr(child, "reset_parameters", None):
            reset()
