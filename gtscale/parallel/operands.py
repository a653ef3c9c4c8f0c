"""Checks the tensors that an operator is given against the shard, and casts them to the types that kernels take."""

from typing import overload

import torch
from torch import Tensor

from gtscale.kernels.backend import sum_type
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.parallel.shard import Shard

_STORAGE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Beside a bias this low, fp32 would lose a node's scores and their log-sum-exp, by which ranks join their edges.
_MASKING_BIAS = -1e6

# A decorator for public operators. As with torch's own functions, a tensor subclass among the arguments then sees the
# whole call. Converted models rely on it.
overridable = torch.overrides.wrap_torch_function(
    lambda *args, **kwargs: [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
)


def autocast(x: Tensor) -> Tensor:
    """Return `x` in the type that autocast computes in."""
    return x.to(compute_type(x))


def compute_type(x: Tensor) -> torch.dtype:
    """Return the type in which autocast would multiply `x`."""
    return autocast_type(x) or x.dtype


def check_edge_tensor(part: Shard, name: str, x: Tensor, width: int | None, per_sample: bool = False) -> None:
    """Raise unless `x` is a floating-point `[edges, width]` tensor on the shard's device. None allows any width.

    With `per_sample` it may begin with an axis of samples.
    """
    edges = part.block.num_edges
    if x.dim() not in (2, 2 + per_sample) or x.shape[-2] != edges or width not in (None, x.shape[-1]):
        hint = "" if part.partition is None else " (a shard takes the rows part.edges)"
        wanted = f"[{edges} edges, {'heads' if width is None else width}]"
        raise ValueError(f"{name} must be {wanted}, not {list(x.shape)}{hint}")
    _check_operand(part, name, x)


def autocast_type(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    on = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if on else None


def node_operands(part: Shard, q: Tensor | None, **sources: Tensor) -> list[Tensor]:
    """Check node tensors against the graph and each other, and cast them as autocast asks."""
    named = sources if q is None else {"q": q, **sources}
    for name, x in named.items():
        nodes = part.num_nodes if name == "q" else part.num_sources
        if x.dim() not in (3, 4) or x.shape[-3] != nodes or x.shape[-1] == 0:
            raise ValueError(f"{name} must be [{nodes} nodes, heads, dim], after any samples, not {list(x.shape)}")
        _check_operand(part, name, x)
    tensors = [autocast(x) for x in named.values()]
    for name, x in zip(named, tensors, strict=True):
        first = tensors[0]
        if x.dtype != first.dtype:
            raise TypeError(f"{name} is {x.dtype}, but q is {first.dtype}")
        if x.shape[-2] != first.shape[-2] or (name == "k" and x.shape[-1] != first.shape[-1]):
            raise ValueError(f"{name} has [heads, dim] = {list(x.shape[-2:])}, but q has {list(first.shape[-2:])}")
    return tensors


def edge_operands(
    part: Shard, q: Tensor, edge_query: Tensor | None, edge_attr: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Check the edge features, and return them and the block's rows of their query in the type of the sums."""
    if edge_query is None or edge_attr is None:
        return edge_query, edge_attr
    check_edge_tensor(part, "edge_attr", edge_attr, edge_query.shape[2])
    refuse_tangents(edge_query)
    return part.to_block(edge_query.to(sum_type(q.dtype)))[0], edge_attr.to(sum_type(q.dtype))


def edge_bias(part: Shard, q: Tensor, bias: Tensor | None) -> Tensor | None:
    """Check an edge bias, and return it as `[edges, this rank's heads]`, after any samples, in the type of the sums."""
    if bias is None:
        return None
    share, bias = part.head_slice(q.shape[-2]), bias[:, None] if bias.dim() == 1 else bias
    heads = share.stop - share.start
    check_edge_tensor(part, "bias", bias, 1 if bias.shape[-1:] == (1,) else heads, per_sample=True)
    bias = bias.to(sum_type(q.dtype))
    return bias.masked_fill(bias <= _MASKING_BIAS, -torch.inf).expand(*bias.shape[:-1], heads).contiguous()


def own_heads(part: Shard, att: Tensor | None, storage: torch.dtype) -> Tensor | None:
    """Return this rank's heads of GATv2's `att`, in the type of the sums."""
    if att is None:
        return None
    _check_operand(part, "att", att)
    return att[:, part.head_slice(att.shape[1])].to(sum_type(storage))


def _check_operand(part: Shard, name: str, x: Tensor) -> None:
    refuse_tangents(x)
    if x.dtype not in _STORAGE_TYPES:
        raise TypeError(f"{name} must be fp32, bf16, fp16 or fp64, not {x.dtype}")
    if x.device != part.device:
        raise ValueError(f"{name} is on {x.device}, but the graph is on {part.device}: move one with .to()")


@overload
def edge_weights(part: Shard, weights: Tensor, storage: torch.dtype) -> Tensor: ...
@overload
def edge_weights(part: Shard, weights: Tensor | None, storage: torch.dtype) -> Tensor | None: ...
def edge_weights(part: Shard, weights: Tensor | None, storage: torch.dtype) -> Tensor | None:
    """Return the weights in a type that kernels take beside `storage`, with 0 for dropped edges."""
    if weights is not None and weights.dtype != storage:
        weights = weights.to(sum_type(storage))
    if part.edge_mask is None:
        return weights
    return part.edge_mask[:, None].to(storage) if weights is None else weights * part.edge_mask[:, None]
