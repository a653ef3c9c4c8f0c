"""PyG's layers whose messages are weighted sums of the sources' rows, computed by gtscale's SpMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gtscale import ops
from gtscale.kernels.backend import sum_type
from gtscale.kernels.dropout import dropout
from gtscale.nn.conv.base import along_flow
from gtscale.nn.dropout import make_key
from gtscale.parallel.across_nodes import reduce
from gtscale.parallel.edge_sums import weighted_in_degrees
from gtscale.parallel.self_loops import with_self_loops
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import sum_at_sources
from gtscale.pyg.layers.relational import rgcn


def weighted_sum(layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Compute `propagate` for a layer that sums its sources as they are."""
    x, weights = arguments["x"], _weights(part, arguments)
    sources = x if isinstance(x, Tensor) else x[0]
    part, weights = along_flow(layer.flow, part, weights)
    return _hop(sources, part, weights)


def normalized_sum(layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Compute `propagate` for a layer that normalises as GCN does. Its own `forward` does that only to a tensor."""
    part, weights, scale = _normalized(layer, part, _weights(part, arguments), arguments["x"].dtype)
    return _hop(arguments["x"], part, weights, scale, scale)


def appnp(layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Compute `APPNP.forward`. As in PyG, each hop drops more of the edges that the last one kept."""
    x = start = arguments["x"]
    part, weights, scale = _normalized(layer, part, _weights(part, arguments), x.dtype)
    for hop in range(layer.K):
        if key is not None and layer.training and layer.dropout:
            weights = _or_ones(weights, part, x.dtype)[:, None]
            weights = dropout(weights, part.global_edge_ids, make_key(int(key), hop), layer.dropout, 0)[:, 0]
        x = (1 - layer.alpha) * _hop(x, part, weights, scale, scale) + layer.alpha * start
    return x


def chebyshev(layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Compute `ChebConv.forward`, the Chebyshev polynomials of `2 L / lambda_max - I`."""
    x = arguments["x"]
    laplacian, lambda_max = _laplacian(layer, part, _weights(part, arguments), x.dtype, arguments.get("lambda_max"))
    out, earlier = layer.lins[0](x), None
    for lin in layer.lins[1:]:
        step = (laplacian(x) * (2 / lambda_max) - x).to(x.dtype)
        x, earlier = step if earlier is None else 2 * step - earlier, x
        out = out + lin(x)
    return out if layer.bias is None else out + layer.bias


_NORMALIZING = "GCNConv", "SGConv", "SSGConv", "TAGConv", "GCN2Conv", "LGConv", "ARMAConv", "MixHopConv"
# For each of PyG's classes, the method that is replaced, and what replaces it.
SPMM_LAYERS = {
    **dict.fromkeys(("GINConv", "GraphConv"), ("propagate", weighted_sum)),
    **dict.fromkeys(_NORMALIZING, ("propagate", normalized_sum)),
    "APPNP": ("forward", appnp),
    "ChebConv": ("forward", chebyshev),
    "RGCNConv": ("forward", rgcn),
}


def _hop(x: Tensor, part: Shard, weights: Tensor | None, before: Any = None, after: Any = None) -> Tensor:
    """Sum the sources of `[..., nodes, channels]`. Each end scales its own row, so no degree travels."""
    rows = (x if before is None else (x * before).to(x.dtype)).movedim(-2, 0)
    out = ops.aggregate(rows.flatten(1), part, weights).unflatten(1, rows.shape[1:]).movedim(0, -2)
    return out.clone() if after is None else (out * after).to(out.dtype)  # Some layers go on in place.


def _weights(part: Shard, arguments: dict[str, Any]) -> Tensor | None:
    if (weights := arguments.get("edge_weight")) is None:
        return None
    ops.check_edge_tensor(part, "edge_weight", weights.reshape(-1, 1), 1)
    return weights.reshape(-1)


def _or_ones(weights: Tensor | None, part: Shard, dtype: torch.dtype) -> Tensor:
    return torch.ones(part.block.num_edges, dtype=sum_type(dtype), device=part.device) if weights is None else weights


def _power(degrees: Tensor, exponent: float, dtype: torch.dtype) -> Tensor:
    """Return a negative power of the degrees as `[nodes, 1]`, with 0 for a node that has no edges."""
    degrees = degrees[:, None].to(sum_type(dtype))
    return degrees.masked_fill(degrees == 0, torch.inf).pow(exponent)


def _normalized(
    layer: Any, part: Shard, weights: Tensor | None, dtype: torch.dtype
) -> tuple[Shard, Tensor | None, Tensor | None]:
    """Return the graph and the weights of PyG's `gcn_norm`, with each node's factor apart from the weights."""
    if not getattr(layer, "normalize", True):
        return *along_flow(layer.flow, part, weights), None
    if getattr(layer, "add_self_loops", False):
        looped, loops = with_self_loops(part)
        fill = 2.0 if getattr(layer, "improved", False) else 1.0
        part, weights = looped, None if weights is None else loops.extend_weights(weights, part.edge_mask, fill)
    part, weights = along_flow(layer.flow, part, weights)
    degrees = weighted_in_degrees(part, weights)
    return part, weights, _power(degrees[part.own_rows], -0.5, dtype)


def _laplacian(
    layer: Any, part: Shard, weights: Tensor | None, dtype: torch.dtype, lambda_max: Any
) -> tuple[Callable[[Tensor], Tensor], Any]:
    """Return the product with PyG's Laplacian, which has no loops and counts outgoing edges, and `lambda_max`."""
    if isinstance(lambda_max, Tensor) and lambda_max.numel() > 1:
        raise ValueError("ChebConv takes one lambda_max, and not one for each graph")
    if lambda_max is None and weights is not None and bool((weights < 0).any()):
        raise ValueError("ChebConv needs lambda_max with negative edge weights")
    weights = _or_ones(weights, part, dtype).to(sum_type(dtype))
    part, loops = with_self_loops(part)
    weights = loops.extend(weights, weights.new_zeros(len(loops.replaced)))
    degrees = sum_at_sources(weights if part.edge_mask is None else weights * part.edge_mask, part)
    if lambda_max is None:  # PyG takes twice the largest entry.
        lambda_max = 2 * (1 if layer.normalization else reduce(degrees, part, "max"))
    part, weights = along_flow(layer.flow, part, weights)
    if layer.normalization is None:
        return lambda x: degrees[:, None] * x - _hop(x, part, weights), lambda_max
    scales = [_power(degrees, -0.5, dtype)] * 2 if layer.normalization == "sym" else [_power(degrees, -1, dtype), None]
    before, after = scales if layer.flow == "source_to_target" else scales[::-1]
    return lambda x: x - _hop(x, part, weights, before, after), lambda_max
