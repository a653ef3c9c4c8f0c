"""The operators, on a whole graph or a shard. Each moves rows to the rank's block, runs a kernel, and moves them back.

An edge `j -> i` lets `i` read from `j`. Node tensors are `[nodes, heads, dim]`, and edge tensors are `[edges, heads]`
in the order of `edge_index`. On a shard they hold the rows `part.nodes` and `part.edges`, edge tensors hold only the
heads `part.head_slice(heads)`, and every rank must make the same calls in the same order.

Any tensor may begin with an axis of samples. One that does not is shared by all samples.
"""

from typing import overload

import torch
from torch import Tensor

from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.backend import sum_type
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.graph import Graph
from gtscale.parallel import chunked_attention, samples
from gtscale.parallel.block import Projection
from gtscale.parallel.edge_sums import in_degrees, sum_edges  # noqa: F401 (gtscale 0.1.0 has them here)
from gtscale.parallel.samples import Operands, count_samples, per_sample
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.sources import at_targets
from gtscale.parallel.unfused_attention import unfused_attention

_STORAGE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Beside a bias this low, fp32 would lose a node's scores and their log-sum-exp, by which ranks join their edges.
_MASKING_BIAS = -1e6
# As with torch's own functions, a tensor subclass sees the whole call. Converted models rely on it.
_overridable = torch.overrides.wrap_torch_function(
    lambda *args, **kwargs: [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
)


@_overridable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph | Shard,
    scale: float | Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute multi-head attention over each node's incoming edges, in one fused pass.

    For each head, and with the sum over the edges `e = (j -> i)`, the result is

        out[i] = sum_j softmax_j(scale * q[i] . k[j] + bias[e]) * v[j]

    Any of `q`, `k`, `v` and a `bias` with heads may begin with an axis of samples, and the result then does too.

    Args:
        q: The queries of the targets, `[nodes, heads, dim]`, in fp32, bf16, fp16 or fp64.
        k: The keys of the sources, `[nodes, heads, dim]`, of the same type.
        v: The values of the sources, `[nodes, heads, value_dim]`, of the same type.
        graph: A `Graph`, or a shard of one. On a shard, `q` holds the rows `part.nodes`, and `k` and `v` hold the rows
            `part.source_nodes`.
        scale: The factor of the scores. It defaults to `dim ** -0.5`. A tensor of one element may be learned.
        bias: A term for each edge's score, which may be learned: `[edges, heads]`, laid out as `sddmm` returns them,
            or `[edges]` or `[edges, 1]` for all heads alike. A bias of -1e6 or lower masks its edge.

    Returns:
        The weighted sums, `[nodes, heads, value_dim]`. A node with no incoming edge gets zeros.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> q = k = torch.ones(3, 1, 4)  # Equal scores give the mean of the values.
        >>> v = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.attention(q, k, v, graph).flatten()
        tensor([0., 0., 3.])
        >>> gtscale.attention(q, k, v, graph, bias=torch.tensor([1.0, 3.0]).log()).flatten()
        tensor([0.0000, 0.0000, 3.5000])
    """
    if isinstance(scale, Tensor):
        refuse_tangents(scale)
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, not the shape {list(scale.shape)}: multiply q instead")
        q, scale = (q * scale.reshape(()), 1.0) if scale.requires_grad else (q, float(scale))
    return attend(q, k, v, as_shard(graph), scale=scale, bias=bias)[0]


@_overridable
def sddmm(q: Tensor, k: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute the dot product `q[i] . k[j]` for each edge `j -> i` and each head.

    `q` and `k` may begin with an axis of samples, and the result then does too.

    Args:
        q: The targets' vectors, `[nodes, heads, dim]`.
        k: The sources' vectors, `[nodes, heads, dim]`, of the same type.
        graph: A `Graph`, or a shard of one. On a shard, they hold the rows `part.nodes` and `part.source_nodes`.

    Returns:
        The products, `[edges, heads]`, in the order of `edge_index`. On a shard they are those of the edges
            `part.edges` and the heads `part.head_slice(heads)`. Under autocast they are fp32.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> x = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.sddmm(x, x, graph).flatten()
        tensor([18., 36.])
    """
    part = as_shard(graph)
    q, k = _operands(part, q, k=k)
    dtype = sum_type(q.dtype) if _autocast_type(q) else q.dtype
    if (count := count_samples(q=(q, 3), k=(k, 3))) is None:
        q, k = part.ends_to_block(q, k)
        return part.block.sddmm(q, k, dtype)
    dim = q.shape[-1]
    q, k = part.ends_to_block(*(samples.as_channels(per_sample(x, count, 3)) for x in (q, k)))
    scores = part.block.sddmm(samples.as_heads(q, count, dim), samples.as_heads(k, count, dim), dtype)
    return samples.edges_from_heads(scores, count, q.shape[1])


@_overridable
def edge_softmax(scores: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute the softmax of the scores over each node's incoming edges, for each head.

    Args:
        scores: The scores, `[edges, heads]` or `[samples, edges, heads]`, laid out as `sddmm` returns them.
        graph: A `Graph`, or a shard of one.

    Returns:
        The weights, in the shape of `scores`. A score of -inf gets 0, even where a node has no other.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> gtscale.edge_softmax(torch.tensor([[1.0], [3.0]]).log(), graph).flatten()
        tensor([0.2500, 0.7500])
    """
    part = as_shard(graph)
    check_edge_tensor(part, "scores", scores, None, per_sample=True)
    if scores.dim() == 3:
        weights = edge_softmax(samples.edges_as_heads(scores), part)
        return samples.edges_from_heads(weights, len(scores), scores.shape[2])
    if part.edge_mask is not None:
        scores = scores.masked_fill(~part.edge_mask[:, None], -torch.inf)
    return part.block.edge_softmax(scores)


@_overridable
def spmm(weights: Tensor, v: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute `out[i]`, the sum of `weights[e] * v[j]` over the edges `e = (j -> i)`, for each head.

    `weights` and `v` may begin with an axis of samples, and the result then does too.

    Args:
        weights: The edges' weights, `[edges, heads]`, laid out as `sddmm` returns them.
        v: The sources' values, `[nodes, heads, dim]`.
        graph: A `Graph`, or a shard of one. On a shard, `v` holds the rows `part.source_nodes`.

    Returns:
        The weighted sums, `[nodes, heads, dim]`. A node with no incoming edge gets zeros.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> v = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.spmm(torch.tensor([[1.0], [0.5]]), v, graph).flatten()
        tensor([0., 0., 4.])
    """
    part = as_shard(graph)
    (v,) = _operands(part, None, v=v)
    heads, dim = v.shape[-2:]
    share = part.head_slice(heads)
    check_edge_tensor(part, "weights", weights, share.stop - share.start, per_sample=True)
    count, weights = count_samples(weights=(weights, 2), v=(v, 3)), _edge_weights(part, weights, v.dtype)
    (v,) = part.sources.to_block(v if count is None else samples.as_channels(per_sample(v, count, 3)))
    if count is None or weights.dim() == 2:
        out = part.block.spmm(weights, v)
    else:
        out = part.block.spmm(samples.edges_as_heads(weights), samples.as_heads(v, count, dim))
        out = out.reshape(len(out), v.shape[1], count * dim)
    out = part.to_owners(out, heads)
    return out if count is None else samples.from_channels(out, count, dim)


# The rest serves the layers, and is not part of the public interface.


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    part: Shard,
    *,
    scale: float | None = None,
    negative_slope: float | None = None,
    edge_query: Tensor | None = None,
    edge_attr: Tensor | None = None,
    dropout: float = 0.0,
    key: Tensor | None = None,
    att: Tensor | None = None,
    bias: Tensor | None = None,
    projection: Projection | None = None,
    fused: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Compute attention with any of the variants that `kernels/backend.py` defines. A `key` turns dropout on.

    It returns the weighted sums of `v` and, for dot scores with edge features, those of `edge_attr`. With GATv2's
    `att`, which is `[1, heads, dim]`, `v` must be `k` and the kernel must be fused.
    """
    q, k, v = _operands(part, q, k=k, v=v)
    given = Operands(q, k, v, edge_query, att, _bias(part, q, bias), projection)
    count, scoring = _count_samples(given), _scoring(q, scale, negative_slope, dropout)
    results = [
        _attend(operands, part, scoring, edge_attr, key, fused)
        for operands in samples.calls(given, count, part, key is not None)
    ]
    out = samples.joined([out for out, _ in results], count, q.shape[-2])
    edge_sums = [sums for _, sums in results if sums is not None]
    return out, samples.joined(edge_sums, count, q.shape[-2]) if edge_sums else None


def attention_weights(
    q: Tensor,
    k: Tensor,
    part: Shard,
    *,
    scale: float | None = None,
    negative_slope: float | None = None,
    edge_query: Tensor | None = None,
    edge_attr: Tensor | None = None,
    dropout: float = 0.0,
    key: Tensor | None = None,
    att: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the edges into this rank's nodes by global ids, and the `[edges, heads]` weights that `attend` uses."""
    q, k = _operands(part, q, k=k)
    given = Operands(q, k, k, edge_query, att)
    count, scoring = _count_samples(given), _scoring(q, scale, negative_slope, dropout)
    results = [
        _weights(operands, part, scoring, edge_attr, key)
        for operands in samples.calls(given, count, part, key is not None)
    ]
    return results[0][0], samples.joined([weights for _, weights in results], count, q.shape[-2])


def aggregate(x: Tensor, part: Shard, weights: Tensor | None = None) -> Tensor:
    """Sum the `[nodes, width]` rows of each node's sources, each times its edge's weight if `[edges]` are given.

    `x` may begin with an axis of samples. Head groups divide the channels between them.
    """
    if x.dim() == 3:
        sums = aggregate(x.movedim(0, 1).flatten(1), part, weights)
        return samples.joined([sums], len(x), x.shape[2])
    (x,) = _operands(part, None, x=x[..., None])
    if weights is not None:
        weights = weights[:, None]
        check_edge_tensor(part, "edge_weight", weights, 1)
    (channels,) = part.sources.to_block(x)
    out = part.block.spmm(_edge_weights(part, weights, x.dtype), channels.transpose(1, 2))
    return part.to_owners(out.transpose(1, 2), x.shape[1])[..., 0]


def autocast(x: Tensor) -> Tensor:
    """Return `x` in the type that autocast computes in."""
    return x.to(compute_type(x))


def compute_type(x: Tensor) -> torch.dtype:
    """Return the type in which autocast would multiply `x`."""
    return _autocast_type(x) or x.dtype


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


def _attend(
    operands: Operands, part: Shard, scoring: Scoring, edge_attr: Tensor | None, key: Tensor | None, fused: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute `attend` for operands without an axis of samples."""
    q, k, v, edge_query, att, bias, projection, _ = operands
    heads, scoring = q.shape[1], _on_this_rank(scoring, operands, part)
    edge_query, edge_attr = _edge_operands(part, q, edge_query, edge_attr)
    edges = Edges(edge_attr, part.edge_mask, None if key is None else part.global_edge_ids, bias)
    is_plain = all(x is None for x in (key, att, *edges))
    if fused and is_plain and chunked_attention.applies_to(part):
        return chunked_attention.chunked_attention(q, k, v, part, scoring), None
    if att is not None:
        v = k.new_empty(len(k), heads, 0)
    # The queries travel apart, so that an edge gathers a key and a value with nothing between them.
    (k, v), (q,) = part.sources.to_block(k, v), part.to_block(q)
    nodes = Nodes(q, k, v, edge_query, key, _own_heads(part, att, q.dtype))
    if fused:
        out, edge_out = part.block.attention(nodes, edges, scoring, projection)
    else:
        out, edge_out = unfused_attention(part.block, nodes, edges, scoring)[0]
    sums_edges = edge_attr is not None and scoring.negative_slope is None
    return part.to_owners(out, heads), part.to_owners(edge_out, heads) if sums_edges else None


def _weights(
    operands: Operands, part: Shard, scoring: Scoring, edge_attr: Tensor | None, key: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `attention_weights` for operands without an axis of samples."""
    heads, scoring = operands.q.shape[1], _on_this_rank(scoring, operands, part)
    edge_query, edge_attr = _edge_operands(part, operands.q, operands.edge_query, edge_attr)
    q, k = part.ends_to_block(operands.q, operands.k)
    nodes = Nodes(q, k, k[..., :1], edge_query, key, _own_heads(part, operands.att, q.dtype))
    edges = Edges(edge_attr, part.edge_mask, part.global_edge_ids)
    return at_targets(unfused_attention(part.block, nodes, edges, scoring)[1], heads, part)


def _count_samples(given: Operands) -> int | None:
    return count_samples(q=(given.q, 3), k=(given.k, 3), v=(given.v, 3), bias=(given.bias, 2))


def _autocast_type(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    on = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if on else None


def _operands(part: Shard, q: Tensor | None, **sources: Tensor) -> list[Tensor]:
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


def _scoring(q: Tensor, scale: float | None, negative_slope: float | None, dropout: float) -> Scoring:
    """Return how attention scores the heads of `q`. The default scale is `dim ** -0.5`."""
    return Scoring(q.shape[-1] ** -0.5 if scale is None else float(scale), negative_slope, dropout)


def _on_this_rank(scoring: Scoring, operands: Operands, part: Shard) -> Scoring:
    """Return `scoring` with the global number of the first head that this rank computes."""
    return scoring._replace(first_head=operands.first_head + part.head_slice(operands.q.shape[1]).start)


def _edge_operands(
    part: Shard, q: Tensor, edge_query: Tensor | None, edge_attr: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Check the edge features, and return them and the block's rows of their query in the type of the sums."""
    if edge_query is None or edge_attr is None:
        return edge_query, edge_attr
    check_edge_tensor(part, "edge_attr", edge_attr, edge_query.shape[2])
    refuse_tangents(edge_query)
    return part.to_block(edge_query.to(sum_type(q.dtype)))[0], edge_attr.to(sum_type(q.dtype))


def _bias(part: Shard, q: Tensor, bias: Tensor | None) -> Tensor | None:
    """Check an edge bias, and return it as `[edges, this rank's heads]`, after any samples, in the type of the sums."""
    if bias is None:
        return None
    share, bias = part.head_slice(q.shape[-2]), bias[:, None] if bias.dim() == 1 else bias
    heads = share.stop - share.start
    check_edge_tensor(part, "bias", bias, 1 if bias.shape[-1:] == (1,) else heads, per_sample=True)
    bias = bias.to(sum_type(q.dtype))
    return bias.masked_fill(bias <= _MASKING_BIAS, -torch.inf).expand(*bias.shape[:-1], heads).contiguous()


def _own_heads(part: Shard, att: Tensor | None, storage: torch.dtype) -> Tensor | None:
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
def _edge_weights(part: Shard, weights: Tensor, storage: torch.dtype) -> Tensor: ...
@overload
def _edge_weights(part: Shard, weights: Tensor | None, storage: torch.dtype) -> Tensor | None: ...
def _edge_weights(part: Shard, weights: Tensor | None, storage: torch.dtype) -> Tensor | None:
    """Return the weights in a type that kernels take beside `storage`, with 0 for dropped edges."""
    if weights is not None and weights.dtype != storage:
        weights = weights.to(sum_type(storage))
    if part.edge_mask is None:
        return weights
    return part.edge_mask[:, None].to(storage) if weights is None else weights * part.edge_mask[:, None]
